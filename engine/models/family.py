"""The description of a model family, and validating readers for the values of config.json."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..architecture import Architecture
from ..errors import StartupError

Config = Mapping[str, Any]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """Maps a Hugging Face config and its tensor names onto the one decoder."""

    model_type: str
    describe: Callable[[Config], Architecture]
    # For each module of `tensors.py`, its name in a checkpoint, with {layer} and {expert}.
    # Modules that share a name split that fused tensor equally, in the order given here.
    names: Mapping[str, str]
    defaults: Config = field(default_factory=dict)  # transformers' defaults for absent keys
    renames: Mapping[str, str] = field(default_factory=dict)  # rewrites prefixes of tensor names
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]
    unused: str = r"\.inv_freq$"  # a regex for checkpoint tensors that may be left unloaded


def read_size(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise StartupError(f"config.json: {key} must be a positive integer, got {value!r}")
    return value


def read_positive(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < math.inf:
        raise StartupError(f"config.json: {key} must be a positive number, got {value!r}")
    return float(value)


def read_activation(config: Config, key: str) -> Any:
    if (name := config.get(key, "silu")) not in _ACTIVATIONS:
        raise StartupError(f"config.json: {key} {name!r} is not supported")
    return _ACTIVATIONS[name]


def read_window(config: Config) -> int | None:
    return None if config.get("sliding_window") is None else read_size(config, "sliding_window")


def read_sliding_layers(config: Config, slides: Callable[[int], bool]) -> list[bool]:
    """Say which layers use the sliding window: by `layer_types`, or else by `slides(index)`."""
    count = read_size(config, "num_hidden_layers")
    if (types := config.get("layer_types")) is None:
        return [slides(index) for index in range(count)]
    if unknown := set(types) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"config.json: layer_types {min(unknown)!r} is not supported")
    if len(types) != count:
        raise StartupError(f"config.json: layer_types names {len(types)} of {count} layers")
    return [name == "sliding_attention" for name in types]


def refuse_if_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise StartupError(f"config.json: {key} is not supported")
