"""Chooses the family that config.json names. Every `Family` in `families` is found."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ..architecture import Architecture
from ..errors import StartupError
from . import families
from .family import Config, Family

_FOUND = [
    found
    for module in pkgutil.iter_modules(families.__path__)
    for found in vars(import_module(f".{module.name}", families.__name__)).values()
    if isinstance(found, Family)
]
FAMILIES = {name: each for each in _FOUND for name in (each.architecture, *each.aliases.values())}
# A config that was saved without its model has no `architectures`, so `model_type` decides.
_BY_MODEL_TYPE = {
    model_type: each.architecture
    for each in _FOUND
    for model_type in (each.model_type, *each.aliases)
}


@contextmanager
def reading_config() -> Iterator[None]:
    """Turn what a missing key or a value of the wrong type raises into a `StartupError`."""
    try:
        yield
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"config.json holds a value that cannot be used: {error}") from None


def identify(config: Config) -> tuple[Family, Architecture]:
    with reading_config():
        model_type = str(config.get("model_type"))
        name = (config.get("architectures") or [_BY_MODEL_TYPE.get(model_type, model_type)])[0]
        if name not in FAMILIES:
            supported = ", ".join(FAMILIES)
            raise StartupError(f"the architecture {name} is not supported; supported: {supported}")
        family = FAMILIES[name]
        for level in config, config.get("text_config") or {}:
            _refuse_for_any_family(level, family)
        arch = family.describe({**family.defaults, **config})
    for heads, kv_heads in {kind.mixer.head_counts for kind in arch.layers}:
        if heads % kv_heads:
            raise StartupError(f"config.json: {kv_heads} KV heads do not divide {heads} heads")
    rotaries = [kind.mixer.rotary for kind in arch.layers if kind.mixer.rotary]
    if any(bool(each.long_frequencies) != bool(arch.rotary_switch) for each in rotaries):
        raise StartupError("config.json: longrope is not supported in this model")
    if arch.moe and arch.moe.experts_per_token > arch.moe.experts:
        raise StartupError("config.json: num_experts_per_tok is more than there are experts")
    return family, arch


def _refuse_for_any_family(config: Config, family: Family) -> None:
    """Refuse the unsupported keys that transformers obeys in every architecture."""
    for entry in (config.get("per_layer_config") or {}).values():
        if unknown := entry.keys() - family.per_layer_keys:
            raise StartupError(f"config.json: {min(unknown)} in per_layer_config is not supported")
    if config.get("is_causal") not in (None, True):
        raise StartupError("config.json: is_causal: false is not supported")
