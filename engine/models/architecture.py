"""The figures that define a decoder, whichever family they came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_eps: float
    rotary_frequencies: tuple[float, ...]
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool


@dataclass(frozen=True)
class Source:
    """A tensor in a checkpoint. A parameter is one or more of them, joined along the first axis."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Family:
    describe: Callable[[Mapping[str, Any]], Architecture]  # from config.json
    sources: Callable[[Architecture], dict[str, list[Source]]]  # by the parameter's dotted path


def read_size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise StartupError(f"config.json: {key} must be a positive integer, got {value!r}")
    return value
