"""What the kinds of head have in common.

A head is one decoder layer with a few tensors of its own, which are all loaded as one weight group.
Given the target's features at position p and the token at p + 1, it predicts the token at p + 2.
"""

from dataclasses import dataclass

from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...architecture import Architecture, LayerKind
from ...architecture.specs import Specs, matrix
from ...attention.cache import PagedCache
from ...config import Numerics
from ...distributed.sharding import all_gather_columns
from ...layers.linear import make_linear
from ...layers.norm import Norm
from ...layers.params import Tensors
from ...layers.step import StepInputs
from ..decoder import EmbedAndHead, Hidden


@dataclass(frozen=True)
class HeadArchitecture:
    arch: Architecture  # its one layer is a `HeadKind`, and its vocabulary is the target's
    # The target's layers whose input it reads, in ascending order. The count of those layers stands
    # for the residual stream after the last one, before the final norm.
    taps: tuple[int, ...]


class Head(nnx.Module):
    """It runs inside `shard_map`, and `ends` are the target's."""

    def features(self, tapped: list[Hidden], ends: EmbedAndHead, num_valid: Array) -> Hidden:
        """Turn the target's residual streams at `taps` into the input of the first draft pass."""
        raise NotImplementedError

    def __call__(
        self,
        features: Hidden,
        ids: Int[Array, "tokens"],
        ends: EmbedAndHead,
        cache: PagedCache,
        step: StepInputs,
    ) -> tuple[Hidden, PagedCache]:
        """Each row has the features at its position p, and the id of the token at p + 1.

        The result stands for the features at p + 1, so the next draft pass takes it as they are.
        """
        raise NotImplementedError

    def logits(
        self, x: Hidden, ends: EmbedAndHead, num_valid: Array
    ) -> Float[Array, "own_rows vocab"]:
        """From a pass's result, over the target's vocabulary. Ids that it never drafts get -inf."""
        raise NotImplementedError


@dataclass(frozen=True)
class HeadKind(LayerKind):
    """A head's layer. It declares the head's other tensors along with its own."""

    def specs(self, arch: Architecture) -> Specs:
        raise NotImplementedError

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> Head:
        raise NotImplementedError


def merge_specs(arch: Architecture, inputs: int, biased: bool = False) -> Specs:
    """The outputs are sharded and padded as an MLP's inner ones are."""
    return matrix("merge", mlp=arch.hidden_size, merged=inputs, biased=biased)


class Merge(nnx.Module):
    """The checkpoints' `fc`, which projects several vectors, side by side, to the hidden size."""

    def __init__(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> None:
        self.size, self.linear = arch.hidden_size, make_linear(tensors, numerics, "merge")

    def __call__(
        self, x: Float[Array, "tokens merged"], num_valid: Array, norm: Norm | None = None
    ) -> Hidden:
        # Its inputs differ widely in scale, so 8 bits for all of them would lose the small ones.
        y = self.linear(x, num_valid, norm=norm, high_precision=True)
        return all_gather_columns(y)[:, : self.size]
