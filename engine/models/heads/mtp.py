"""The multi-token prediction head in the checkpoints of Qwen3.5 and Qwen3-Next.

It merges the token's embedding with the target's output, and runs one layer of full attention. The
embeddings and the LM head are the target's.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp

from ....sampling.shapes import Array, Float, Int
from ...architecture import Architecture, LayerKind
from ...architecture.specs import Specs, small
from ...attention.cache import PagedCache
from ...config import Numerics
from ...distributed.sharding import all_to_all_rows
from ...errors import StartupError
from ...layers.embedding import look_up
from ...layers.norm import make_norm
from ...layers.params import Tensors
from ...layers.step import StepInputs
from ..decoder import EmbedAndHead, Hidden, Layer, layer_specs
from ..families.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from ..families.qwen3_next import QWEN3_NEXT
from ..family import Config, Family, refuse_if_set
from .head import Head, HeadArchitecture, HeadKind, Merge, merge_specs

PREFIX = "mtp."
_FAMILIES = QWEN3_5, QWEN3_5_TEXT, QWEN3_5_MOE, QWEN3_5_MOE_TEXT, QWEN3_NEXT
_NAMES = {
    "token_norm": "mtp.pre_fc_norm_embedding",
    "feature_norm": "mtp.pre_fc_norm_hidden",
    "merge": "mtp.fc",
    "norm": "mtp.norm",
}


@dataclass(frozen=True)
class MtpKind(HeadKind):
    def specs(self, arch: Architecture) -> Specs:
        specs = layer_specs(arch, self) | merge_specs(arch, 2 * arch.hidden_size)
        for name in "token_norm", "feature_norm", "norm":
            specs |= small(name, hidden=arch.hidden_size)
        return specs

    def build(self, tensors: Tensors, arch: Architecture, numerics: Numerics) -> "Mtp":
        return Mtp(tensors, arch, self, numerics)


class Mtp(Head):
    """Its features, and so its results too, come after a final norm."""

    def __init__(
        self, tensors: Tensors, arch: Architecture, kind: LayerKind, numerics: Numerics
    ) -> None:
        self.token_norm = make_norm(tensors, arch, numerics, "token_norm")
        self.feature_norm = make_norm(tensors, arch, numerics, "feature_norm")
        self.merge = Merge(tensors, arch, numerics)
        self.layer = Layer(tensors, arch, kind, numerics)
        self.norm = make_norm(tensors, arch, numerics, "norm")

    def features(self, tapped: list[Hidden], ends: EmbedAndHead, num_valid: Array) -> Hidden:
        return ends.norm(tapped[0], num_valid)

    def __call__(
        self,
        features: Hidden,
        ids: Int[Array, "tokens"],
        ends: EmbedAndHead,
        cache: PagedCache,
        step: StepInputs,
    ) -> tuple[Hidden, PagedCache]:
        num_valid = step.num_valid
        tokens = self.token_norm(look_up(ends.embedding, ids), num_valid)
        both = jnp.concatenate([tokens, self.feature_norm(features, num_valid)], axis=1)
        x, cache = self.layer(self.merge(both, num_valid), cache, step)
        return self.norm(x, num_valid), cache

    def logits(
        self, x: Hidden, ends: EmbedAndHead, num_valid: Array
    ) -> Float[Array, "own_rows vocab"]:
        logits = all_to_all_rows(ends.lm_head(x, num_valid, high_precision=True))
        return logits[:, : ends.arch.vocab_size]


def describe_mtp(config: Config, family: Family, target: Architecture) -> HeadArchitecture:
    """`config` and `family` are those of the checkpoint that holds the head."""
    if family not in _FAMILIES:
        raise StartupError(
            f"only the heads of Qwen3.5 and Qwen3-Next are supported, not {family.architecture}'s"
        )
    text = config.get("text_config") or config
    if (count := text.get("mtp_num_hidden_layers", 1)) != 1:
        fault = "which is not supported" if count else "so the checkpoint has no head"
        raise StartupError(f"config.json: mtp_num_hidden_layers is {count!r}, {fault}")
    refuse_if_set(text, "mtp_use_dedicated_embeddings")
    # Its MLP is of the kind that the model's first layer has.
    text = {**text, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config = {**config, "text_config": text} if config.get("text_config") else text
    arch = family.describe({**family.defaults, **config})
    sizes, wanted = ((each.hidden_size, each.vocab_size) for each in (arch, target))
    if sizes != wanted:
        raise StartupError(f"its hidden size and vocabulary are {sizes}, and the model's {wanted}")
    kind = MtpKind(arch.layers[0].mixer, arch.layers[0].mlp)
    arch = replace(arch, layers=(kind,), tied_embeddings=False)
    return HeadArchitecture(arch, taps=(len(target.layers),))


def mtp_family(family: Family) -> Family:
    """Where a checkpoint of `family` keeps the head, whose layer is named as the others are."""
    names = {
        module: tuple(
            replace(stored, name=PREFIX + stored.name.removeprefix("model."))
            for stored in family.spellings(module)
        )
        for module in family.names
    }
    return replace(family, names=names | _NAMES, renames={}, unused=r"\.inv_freq$|^(?!mtp\.)")
