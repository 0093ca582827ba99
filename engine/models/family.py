"""The description of a model family, and validating readers for the values of config.json."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..architecture import Architecture, LayerKind, MlpConfig
from ..errors import StartupError

Config = Mapping[str, Any]

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Stored:
    """How a checkpoint stores one of our modules. A plain string stands for just the `name`.

    Modules that share a name are fused: their outputs follow each other, in the order of
    `Family.names`. An expert's module with no {expert} in its name is stacked, experts first.
    """

    name: str  # with {layer} and {expert}
    suffixes: Mapping[str, str] | None = None  # by part, in place of ".weight" and ".bias"
    transposed: bool = False  # a matrix is stored as [inputs, outputs]
    # A fused tensor may be cut into equal blocks, such as heads, each with a share of every module.
    blocks: Callable[[LayerKind], int] | None = None
    order: Callable[[LayerKind], np.ndarray] | None = None  # which stored output each of ours is
    all_layers_along: int | None = None  # the tensor has every layer's, side by side on this axis


BARE = {"weight": "", "bias": "_bias"}  # the suffixes of parameters that belong to no module
Spellings = str | Stored | tuple[str | Stored, ...]  # of several, the first that is there is read


@dataclass(frozen=True, kw_only=True)
class Family:
    """Maps a Hugging Face config and its tensor names onto the one decoder."""

    architecture: str  # as in config.json's `architectures`
    model_type: str
    describe: Callable[[Config], Architecture]
    names: Mapping[str, Spellings]  # by module, as the layers declare them
    defaults: Config = field(default_factory=dict)  # transformers' defaults for absent keys
    renames: Mapping[str, str] = field(default_factory=dict)  # rewrites prefixes of tensor names
    unused: str = r"\.inv_freq$"  # a regex for checkpoint tensors that may be left unloaded
    per_layer_keys: tuple[str, ...] = ()  # those that it applies from `per_layer_config`
    aliases: Mapping[str, str] = field(default_factory=dict)  # more architectures, by model type

    def spellings(self, module: str) -> list[Stored]:
        given = self.names[module]
        listed = given if isinstance(given, tuple) else (given,)
        return [Stored(each) if isinstance(each, str) else each for each in listed]

    def canonical_name(self, stored: str) -> str:
        """A checkpoint tensor's name, with `renames` applied."""
        for prefix, canonical in self.renames.items():
            if stored.startswith(prefix):
                return canonical + stored.removeprefix(prefix)
        return stored

    def inside(self, architecture: str, model_type: str, unused: str, tied: bool) -> "Family":
        """This family as the text half of a multimodal one, whose other tensors match `unused`.

        The outer config says whether the head is `tied`, and that is the default.
        """

        def describe(config: Config) -> Architecture:
            ties = {"tie_word_embeddings": config.get("tie_word_embeddings", tied)}
            return self.describe({**self.defaults, **config["text_config"], **ties})

        return Family(
            architecture=architecture,
            model_type=model_type,
            describe=describe,
            names=self.names,
            renames={"language_model.": "", "model.language_model.": "model."},
            unused=f"{self.unused}|{unused}",
            per_layer_keys=self.per_layer_keys,
        )


def with_mixers(
    arch: Architecture, where: list[bool] | None = None, **changes: Any
) -> Architecture:
    """Change the mixer's config in every layer, or in those that `where` marks."""
    mixers: list[Any] = [kind.mixer for kind in arch.layers]
    layers = (
        replace(kind, mixer=replace(mixers[index], **changes))
        if not where or where[index]
        else kind
        for index, kind in enumerate(arch.layers)
    )
    return replace(arch, layers=tuple(layers))


def with_mlps(arch: Architecture, mlp: MlpConfig, where: list[bool] | None = None) -> Architecture:
    """Put `mlp` in every layer, or in those that `where` marks."""
    layers = (
        replace(kind, mlp=mlp) if not where or where[index] else kind
        for index, kind in enumerate(arch.layers)
    )
    return replace(arch, layers=tuple(layers))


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


def read_layer_configs(config: Config) -> list[Config]:
    """The config as each layer sees it, with its entry of `per_layer_config` applied."""
    layers = range(read_size(config, "num_hidden_layers"))
    entries = {int(index): own for index, own in (config.get("per_layer_config") or {}).items()}
    if unknown := entries.keys() - layers:
        raise StartupError(f"config.json: per_layer_config names a missing layer, {min(unknown)}")
    return [{**config, **entries.get(index, {})} for index in layers]


def refuse_if_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise StartupError(f"config.json: {key} is not supported")
