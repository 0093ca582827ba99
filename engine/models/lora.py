"""The tensors that an adapter adds to a weight group: two factors for each linear layer.

They are named as the group's other tensors are, such as "query.lora_a". Each has the axes of the
matrix that it adapts, so the same rules pad and shard it.
"""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...sampling.shapes import Array, Float
from ..adapter import Factors
from ..architecture import Architecture, LayerKind
from ..architecture.specs import Spec, Specs
from ..config.lora import LoraShape
from ..distributed.sharding import AXIS, own_shard
from .tensors import alignments, specs

_ROUTERS = "router", "shared_router"  # linear layers that are not `is_large`
# transformers fuses these two, and so peft gives them one adapter of twice the rank.
_DOUBLE_RANK = "expert_gate", "expert_up"


def linear_layers(arch: Architecture, kind: LayerKind | None) -> dict[str, Spec]:
    """Each matrix that an adapter may change, by module, as [*experts, outputs, inputs].

    The embedding counts as a linear layer whose inputs are the vocabulary. A tied head is adapted
    apart from it.
    """
    found = {
        module: spec
        for name, spec in specs(arch, kind).items()
        if name == f"{(module := name.partition('.')[0])}.weight"
        and (spec.is_large or module in _ROUTERS)
        and module != "per_layer_embedding"
    }
    if gate := found.get("shared_router"):
        found["shared_router"] = Spec(("logit", *gate.axes), (1, *gate.shape))
    if kind is None and (table := found["embedding"]):
        found = {"embedding": Spec(table.axes[::-1], table.shape[::-1]), "head": table}
    return found


def rank_multiple(module: str) -> int:
    """How many times `LoraShape.rank` this module has room for."""
    return 2 if module in _DOUBLE_RANK else 1


def lora_specs(arch: Architecture, kind: LayerKind | None, lora: LoraShape) -> Specs:
    found: Specs = {}
    for module, spec in linear_layers(arch, kind).items():
        for part, index in ("lora_a", -2), ("lora_b", -1):
            axes, shape = list(spec.axes), list(spec.shape)
            axes[index], shape[index] = "lora_rank", lora.rank * rank_multiple(module)
            found[f"{module}.{part}"] = Spec(tuple(axes), tuple(shape), kv_heads=spec.kv_heads)
    return found


def flatten_factors(
    factors: Mapping[str, Factors], arch: Architecture, kind: LayerKind | None, lora: LoraShape
) -> Float[np.ndarray, "size"]:
    """Lays a group's factors end to end. Zeros stand for the ranks and modules that they lack."""
    declared = _with_room(lora_specs(arch, kind, lora), lora)
    flat, start = np.zeros(sum(math.prod(spec.shape) for spec in declared.values()), "float32"), 0
    for name, spec in declared.items():
        module, part = name.split(".")
        view = flat[start : (start := start + math.prod(spec.shape))].reshape(spec.shape)
        if module in factors:
            own = factors[module][part == "lora_b"]
            view[tuple(map(slice, own.shape))] = own
    return flat


def factor_shards(
    flat: Float[Array, "size"] | None,
    arch: Architecture,
    kind: LayerKind | None,
    lora: LoraShape | None,
) -> dict[str, Array]:
    """This device's shards of what `flatten_factors` made, or of zeros. It runs in `shard_map`.

    A module that has no room gets zeros, in case it shares its product with one that has.
    """
    if lora is None:
        return {}
    sent = _with_room(declared := lora_specs(arch, kind, lora), lora)
    units, shards, start = alignments(arch, kind, lax.axis_size(AXIS)), {}, 0
    for name, spec in declared.items():
        whole = jnp.zeros(spec.shape)
        if flat is not None and name in sent:
            whole = flat[start : (start := start + whole.size)].reshape(spec.shape)
        shards[name] = own_shard(whole, spec, units)
    return shards


def _with_room(declared: Specs, lora: LoraShape) -> Specs:
    return {name: spec for name, spec in declared.items() if name.split(".")[0] in lora.modules}
