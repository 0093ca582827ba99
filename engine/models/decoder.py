"""The decoder, as one device runs it over a ragged batch. The residual stream is float32."""

from typing import TypeVar

from flax import nnx

from ...sampling.shapes import Array, Float, Int
from ..architecture import Architecture, LayerKind
from ..architecture.specs import Specs, matrix, small
from ..attention.cache import PagedCache, RecurrentCache
from ..config import Numerics
from ..distributed.sharding import all_to_all_rows
from ..kernels.masking import soft_cap
from ..layers.embedding import EmbeddingLora, PerLayerInput, look_up, per_layer_input_specs
from ..layers.linear import Linear, NativeLinear, make_linear
from ..layers.linear.lora import AdaptedLinear, LowRank, Projections
from ..layers.norm import Norm, make_norm
from ..layers.params import Tensors, optional_param
from ..layers.scaling import scale_and_add
from ..layers.step import StepInputs

Hidden = Float[Array, "tokens hidden"]
Cache = TypeVar("Cache", bound=PagedCache | RecurrentCache)


def _norm_names(arch: Architecture) -> list[str]:
    pre = ["attention_norm", "mlp_norm"] if arch.pre_norms else []
    return pre + (["attention_post_norm", "mlp_post_norm"] if arch.post_norms else [])


def layer_specs(arch: Architecture, kind: LayerKind) -> Specs:
    specs = kind.mixer.specs(arch) | kind.mlp.specs(arch)
    for name in _norm_names(arch):
        specs |= small(name, hidden=arch.hidden_size, biased=arch.layer_norm)
    if arch.per_layer_input_size:
        specs |= per_layer_input_specs(arch)
    return specs | (small("layer_scalar", scalar=1) if arch.layer_scalars else {})


class Layer(nnx.Module):
    def __init__(
        self, tensors: Tensors, arch: Architecture, kind: LayerKind, numerics: Numerics
    ) -> None:
        self.arch, self.numerics = arch, numerics
        norms = {name: make_norm(tensors, arch, numerics, name) for name in _norm_names(arch)}
        self.mixer_norm = norms.get("attention_norm")
        self.mixer = kind.mixer.build(tensors, arch, numerics)
        self.mixer_post_norm = norms.get("attention_post_norm")
        self.mlp_norm = norms.get("mlp_norm")
        self.mlp = kind.mlp.build(tensors, arch, numerics)
        self.mlp_post_norm = norms.get("mlp_post_norm")
        self.per_layer_input = (
            PerLayerInput(tensors, arch, numerics) if arch.per_layer_input_size else None
        )
        self.scalar = optional_param(tensors, ("layer_scalar",), "weight")

    def __call__(self, x: Hidden, cache: Cache, step: StepInputs) -> tuple[Hidden, Cache]:
        num_valid = step.num_valid
        if self.arch.post_norms or self.arch.residual_scale != 1:
            mixed, cache = self.mixer(x, cache, step, norm=self.mixer_norm)
            x = self._add_branch(x, mixed, self.mixer_post_norm, num_valid)
            y = self.mlp(x, num_valid, norm=self.mlp_norm)
            x = self._add_branch(x, y, self.mlp_post_norm, num_valid)
        else:  # each branch adds itself to the residual stream, in its last product
            x, cache = self.mixer(x, cache, step, norm=self.mixer_norm, residual=x)
            x = self.mlp(x, num_valid, norm=self.mlp_norm, residual=x)
        if self.per_layer_input is not None:
            x += self.per_layer_input(x, step)
        if self.scalar is not None:
            x = scale_and_add(x, self.scalar[...], None, num_valid, self.numerics)
        return x, cache

    def _add_branch(self, x: Hidden, y: Hidden, post_norm: Norm | None, num_valid: Array) -> Hidden:
        y, scale = y if post_norm is None else post_norm(y, num_valid), self.arch.residual_scale
        return x + y if scale == 1 else scale_and_add(y, scale, x, num_valid, self.numerics)


def embed_and_head_specs(arch: Architecture) -> Specs:
    vocab, hidden = arch.vocab_size, arch.hidden_size
    specs = matrix("embedding", vocab=vocab, hidden=hidden)
    specs |= small("norm", hidden=hidden, biased=arch.layer_norm)
    if arch.learned_positions:
        specs |= small("positions", positions=arch.context_length, hidden=hidden)
    return specs if arch.tied_embeddings else specs | matrix("head", vocab=vocab, hidden=hidden)


class EmbedAndHead(nnx.Module):
    """The embeddings, the final norm and the LM head. The vocabulary is sharded over devices."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.arch = arch
        self.embedding = make_linear(tensors, numerics, "embedding")
        self.positions = optional_param(tensors, ("positions",), "weight")
        self.norm = make_norm(tensors, arch, numerics, "norm", scale=arch.logit_scale)
        self.head = None if arch.tied_embeddings else make_linear(tensors, numerics, "head")
        self.embedding_lora = nnx.data(EmbeddingLora.empty(tensors, numerics))
        head_lora = LowRank.empty(tensors, numerics, Projections(("head",)))
        self.tied_head_lora = nnx.data(head_lora if arch.tied_embeddings else None)

    @property
    def lm_head(self) -> Linear | NativeLinear | AdaptedLinear:
        if self.tied_head_lora is not None:
            return AdaptedLinear(self.embedding, self.tied_head_lora)
        return self.embedding if self.head is None else self.head

    def embed(self, ids: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Hidden:
        x = look_up(self.embedding, ids)
        x = x if self.embedding_lora is None else self.embedding_lora(ids, x)
        x *= self.arch.embedding_scale
        return x if self.positions is None else x + self.positions[...][positions]

    def logits(self, x: Hidden, num_valid: Array) -> Float[Array, "own_rows vocab"]:
        """Return all logits for this device's rows, since sampling is sharded by row."""
        # Quantizing the head's input to 8 bits costs as much perplexity as all the others together.
        logits = all_to_all_rows(self.lm_head(x, num_valid, norm=self.norm, high_precision=True))
        return soft_cap(logits[:, : self.arch.vocab_size], self.arch.final_logit_softcap)
