"""The EAGLE-3 head: a Llama layer whose attention reads the token beside the target's features.

Those features are a projection of several of the target's layers. Its LM head usually covers only
the commonest tokens.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from flax import nnx

from ....sampling.shapes import Array, Float, Int
from ...architecture import Architecture
from ...architecture.specs import Specs, matrix, small
from ...attention.cache import PagedCache
from ...config import Numerics
from ...distributed.sharding import all_to_all_rows
from ...layers.embedding import look_up
from ...layers.linear import make_linear
from ...layers.norm import make_norm
from ...layers.params import Tensors
from ...layers.step import StepInputs
from ..decoder import EmbedAndHead, Hidden
from .head import Head, HeadKind, Merge, merge_specs

OFFSETS = "draft_offsets.weight"  # `d2t`: draft token i is the target's token i + offsets[i]


@dataclass(frozen=True, kw_only=True)
class Eagle3Kind(HeadKind):
    tap_count: int  # with none, the features are the target's output, and nothing is merged
    tap_size: int  # the target's hidden size
    merge_bias: bool = False
    norm_all_taps: bool = False  # one norm over the taps side by side
    norm_each_tap: bool = False  # and then a norm on each
    norm_before_residual: bool = False  # the residual stream starts from the normed features
    norm_output: bool = False  # the next pass takes the result after the final norm
    own_embedding: bool = False
    draft_vocab_size: int | None = None  # of its own LM head; with none, it uses the target's
    has_offsets: bool = False  # otherwise its ids are the target's

    def specs(self, arch: Architecture) -> Specs:
        hidden, merged = arch.hidden_size, self.tap_count * self.tap_size
        wide = self.mixer.specs(replace(arch, hidden_size=2 * hidden))
        specs = self.mixer.specs(arch) | self.mlp.specs(arch)
        specs |= {f"{name}.weight": wide[f"{name}.weight"] for name in ("query", "key", "value")}
        for name in "token_norm", "feature_norm", "mlp_norm", "norm":
            specs |= small(name, hidden=hidden)
        if self.tap_count:
            specs |= merge_specs(arch, merged, self.merge_bias)
        if self.norm_all_taps:
            specs |= small("taps_norm", merged=merged)
        for index in range(self.tap_count if self.norm_each_tap else 0):
            specs |= small(f"tap_norm_{index}", tap=self.tap_size)
        if self.own_embedding:
            specs |= matrix("embedding", vocab=arch.vocab_size, hidden=hidden)
        if self.draft_vocab_size:
            specs |= matrix("head", vocab=self.draft_vocab_size, hidden=hidden)
            specs |= (
                small("draft_offsets", drafts=self.draft_vocab_size) if self.has_offsets else {}
            )
        return specs

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "Eagle3":
        return Eagle3(tensors, arch, self, numerics)


class Eagle3(Head):
    def __init__(
        self, tensors: Tensors, arch: Architecture, kind: Eagle3Kind, numerics: Numerics
    ) -> None:
        self.arch, self.kind = arch, kind
        self.taps_norm = (
            make_norm(tensors, arch, numerics, "taps_norm") if kind.norm_all_taps else None
        )
        normed = range(kind.tap_count if kind.norm_each_tap else 0)
        self.tap_norms = nnx.List(
            [make_norm(tensors, arch, numerics, f"tap_norm_{index}") for index in normed]
        )
        self.merge = Merge(tensors, arch, numerics) if kind.tap_count else None
        self.embedding = make_linear(tensors, numerics, "embedding") if kind.own_embedding else None
        self.token_norm = make_norm(tensors, arch, numerics, "token_norm")
        self.feature_norm = make_norm(tensors, arch, numerics, "feature_norm")
        self.mixer = kind.mixer.build(tensors, arch, numerics)
        self.mlp_norm = make_norm(tensors, arch, numerics, "mlp_norm")
        self.mlp = kind.mlp.build(tensors, arch, numerics)
        self.norm = make_norm(tensors, arch, numerics, "norm")
        self.head = make_linear(tensors, numerics, "head") if kind.draft_vocab_size else None
        self.columns = (
            nnx.Param(_columns(tensors[OFFSETS], arch.vocab_size)) if kind.has_offsets else None
        )

    def features(self, tapped: list[Hidden], ends: EmbedAndHead, num_valid: Array) -> Hidden:
        if self.merge is None:
            return ends.norm(tapped[0], num_valid)
        x = jnp.concatenate(tapped, axis=1)
        x = x if self.taps_norm is None else self.taps_norm(x, num_valid)
        if self.kind.norm_each_tap:
            pairs = zip(self.tap_norms, jnp.split(x, len(tapped), axis=1), strict=True)
            x = jnp.concatenate([norm(tap, num_valid) for norm, tap in pairs], axis=1)
        return self.merge(x, num_valid)

    def __call__(
        self,
        features: Hidden,
        ids: Int[Array, "tokens"],
        ends: EmbedAndHead,
        cache: PagedCache,
        step: StepInputs,
    ) -> tuple[Hidden, PagedCache]:
        num_valid = step.num_valid
        # Heads are trained on the stored rows, whatever the target's `embedding_scale`.
        tokens = look_up(ends.embedding if self.embedding is None else self.embedding, ids)
        normed = self.feature_norm(features, num_valid)
        both = jnp.concatenate([self.token_norm(tokens, num_valid), normed], axis=1)
        residual = normed if self.kind.norm_before_residual else features
        x, cache = self.mixer(both, cache, step, norm=None, residual=residual)
        x = self.mlp(x, num_valid, norm=self.mlp_norm, residual=x)
        return self.norm(x, num_valid) if self.kind.norm_output else x, cache

    def logits(
        self, x: Hidden, ends: EmbedAndHead, num_valid: Array
    ) -> Float[Array, "own_rows vocab"]:
        head = ends.lm_head if self.head is None else self.head
        norm = None if self.kind.norm_output else self.norm
        logits = all_to_all_rows(head(x, num_valid, norm=norm, high_precision=True))
        logits *= self.arch.logit_scale
        if self.columns is None:
            return logits[:, : self.arch.vocab_size]
        columns = self.columns[...]
        return jnp.where(columns >= 0, jnp.take(logits, columns, axis=1, mode="clip"), -jnp.inf)


def _columns(offsets: Int[Array, "drafts"], vocab_size: int) -> Int[Array, "vocab"]:
    """Each target token's column of the draft logits, or -1. With it, a step needs no scatter."""
    drafts = jnp.arange(len(offsets), dtype=jnp.int32)
    return jnp.full(vocab_size, -1, jnp.int32).at[drafts + offsets.astype(jnp.int32)].set(drafts)
