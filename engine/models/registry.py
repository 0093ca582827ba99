"""Chooses the family that config.json names. Every `Family` in this folder is found."""

import pkgutil
from importlib import import_module
from pathlib import Path

from ..architecture import Architecture
from ..errors import StartupError
from .family import Config, Family, refuse_if_set

FAMILIES = {
    found.architecture: found
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    for found in vars(import_module(f".{module.name}", __package__)).values()
    if isinstance(found, Family)
}
# A config that was saved without its model has no `architectures`, so `model_type` decides.
_BY_MODEL_TYPE = {family.model_type: name for name, family in FAMILIES.items()}


def identify(config: Config) -> tuple[Family, Architecture]:
    try:
        model_type = str(config.get("model_type"))
        name = (config.get("architectures") or [_BY_MODEL_TYPE.get(model_type, model_type)])[0]
        if name not in FAMILIES:
            supported = ", ".join(FAMILIES)
            raise StartupError(f"the architecture {name} is not supported; supported: {supported}")
        for level in config, config.get("text_config") or {}:
            _refuse_for_any_family(level)
        family = FAMILIES[name]
        arch = family.describe({**family.defaults, **config})
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"config.json holds a value that cannot be used: {error}") from None
    for heads, kv_heads in {kind.mixer.head_counts for kind in arch.layers}:
        if heads % kv_heads:
            raise StartupError(f"config.json: {kv_heads} KV heads do not divide {heads} heads")
    if arch.moe and arch.moe.experts_per_token > arch.moe.experts:
        raise StartupError("config.json: num_experts_per_tok is more than there are experts")
    return family, arch


def _refuse_for_any_family(config: Config) -> None:
    """Refuse the unsupported keys that transformers obeys in every architecture."""
    refuse_if_set(config, "per_layer_config")
    if config.get("is_causal") not in (None, True):
        raise StartupError("config.json: is_causal: false is not supported")
