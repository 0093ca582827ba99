"""Gives the parameters of Tunix's Llama 3, Qwen2 and Qwen3 under transformers' names."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from ...sampling.errors import invalid
from ..loader.arrays import Rearranged

Change = Callable[[Any], Any]


def _from_inputs_first(x: Any) -> Any:
    return x.reshape(len(x), -1).T


def _from_outputs_last(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1]).T


def _expert(index: int, x: Any) -> Any:
    return x[index].T


_LAYER, _OWN = r"layers\.(\d+)\.", r"model.layers.\1."
# Each of Tunix's names, then transformers' name, and how the layout differs, if it does.
_RULES: list[tuple[str, str, Change | None]] = [
    (r"embedder\.input_embedding", "model.embed_tokens.weight", None),
    (r"final_norm\.w", "model.norm.weight", None),
    (r"lm_head\.w", "lm_head.weight", _from_inputs_first),
    (_LAYER + r"(\w+_layernorm)\.w", _OWN + r"\2.weight", None),
    (_LAYER + r"attn\.([qkv]_proj)\.w", _OWN + r"self_attn.\2.weight", _from_inputs_first),
    (_LAYER + r"attn\.o_proj\.w", _OWN + "self_attn.o_proj.weight", _from_outputs_last),
    (_LAYER + r"attn\.([qk]_norm)\.w", _OWN + r"self_attn.\2.weight", None),
    (_LAYER + r"attn\.([qkv])_bias", _OWN + r"self_attn.\2_proj.bias", None),
    (_LAYER + r"mlp\.(\w+_proj)\.kernel", _OWN + r"mlp.\2.weight", _from_inputs_first),
    (_LAYER + r"mlp\.router\.kernel", _OWN + "mlp.gate.weight", _from_inputs_first),
]
_EXPERTS = _LAYER + r"mlp\.(\w+_proj)"  # [experts, inputs, outputs]


def to_transformers(params: Any) -> dict[str, Any]:
    """`params` is an `nnx.State`. No array is copied until the engine reads it."""
    found = {}
    for path, param in nnx.to_flat_state(params):
        found.update(_renamed(".".join(map(str, path)), param[...]))
    return found


def _renamed(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    if found := re.fullmatch(_EXPERTS, name):
        for index in range(len(array)):
            own = found.expand(rf"{_OWN}mlp.experts.{index}.\2.weight")
            yield own, Rearranged(array, functools.partial(_expert, index))
        return
    for pattern, template, change in _RULES:
        if found := re.fullmatch(pattern, name):
            yield found.expand(template), Rearranged(array, change) if change else array
            return
    raise invalid(
        "params",
        f" has {name}, which is no weight of Tunix's Llama 3, Qwen2 or Qwen3; for another model, "
        "or one with LoRA, pass a to_transformers that gives its whole weights",
    )
