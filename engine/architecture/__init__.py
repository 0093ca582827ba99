"""The hyperparameters of a decoder, in one form for every model family.

A layer is a mixer, which passes information between tokens, and then an MLP. Each kind of either is
one file of layers/, with a frozen config that implements a protocol below.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from .specs import Specs
from .state import LayerState

Methods = tuple[tuple[str, Any], ...]  # pairs of a module's name and its quantization method


@dataclass(frozen=True)
class RotaryConfig:
    frequencies: tuple[float, ...]  # `inv_freq` in transformers, with RoPE scaling applied
    scale: float = 1.0  # multiplies cos and sin; YaRN's attention factor
    long_frequencies: tuple[float, ...] | None = None  # for sequences beyond `rotary_switch`


class Block(Protocol):
    """What the configs of mixers and of MLPs have in common."""

    def specs(self, arch: "Architecture") -> Specs: ...

    def build(self, tensors: Any, arch: "Architecture", numerics: Any) -> Any:
        """Make the module from one device's shard of the tensors, for these `Numerics`."""
        ...

    def temporaries(self, arch: "Architecture", devices: int) -> int:
        """Estimate the bytes that each token takes on one device, at the block's widest stage."""
        ...

    def narrowed(self) -> Self:
        """A small copy with the same options, for start-up's self-test."""
        ...


class MixerConfig(Block, Protocol):
    """Its module is called as `mixer(x, cache, step, norm=, residual=)`, and returns `(y, cache)`.

    The cache is a `PagedCache` or a `RecurrentCache`, as `state` declares.
    """

    @property
    def rotary(self) -> RotaryConfig | None: ...

    @property
    def head_counts(self) -> tuple[int, int]:
        """Heads that devices share out, and KV heads, which are repeated if there are too few."""
        ...

    def state(self, devices: int) -> LayerState: ...


class MlpConfig(Block, Protocol):
    """Its module is called as `mlp(x, num_valid, norm=, residual=)`."""

    @property
    def intermediate_size(self) -> int: ...

    @property
    def experts(self) -> int:
        """It is 0 for a dense MLP."""
        ...

    @property
    def experts_per_token(self) -> int: ...


@dataclass(frozen=True)
class LayerKind:
    """Everything that may differ between the layers of one model."""

    mixer: MixerConfig
    mlp: MlpConfig
    methods: Methods = ()  # how its quantized modules are held


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a family reads from config.json. The fields' defaults describe Llama."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerKind, ...]
    context_length: int
    norm_eps: float
    tied_embeddings: bool
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    layer_norm: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    norm_offset: float = 0.0  # added to the stored weight of each norm
    pre_norms: bool = True  # norms on the inputs of the mixer and of the MLP
    post_norms: bool = False  # norms on their outputs
    residual_scale: float = 1.0  # multiplies those outputs as they join the residual stream
    layer_scalars: bool = False  # each layer ends by multiplying the stream by a stored number
    learned_positions: bool = False
    embedding_scale: float = 1.0
    per_layer_input_size: int = 0  # each layer also embeds the token, in this many dimensions
    rotary_switch: int | None = None  # LongRoPE: a longer sequence has other frequencies throughout
    logit_scale: float = 1.0
    final_logit_softcap: float | None = None
    methods: Methods = ()  # of the embeddings and the head

    @property
    def moe(self) -> MlpConfig | None:
        """The mixture of experts, which is the same in every layer that has one."""
        return next((kind.mlp for kind in self.layers if kind.mlp.experts), None)

    def states(self, devices: int) -> list[LayerState]:
        return [kind.mixer.state(devices) for kind in self.layers]
