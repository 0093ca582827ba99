"""Chooses the family that config.json names."""

from collections.abc import Mapping
from typing import Any

from ..errors import StartupError
from .architecture import Architecture, Family
from .llama import LLAMA

FAMILIES = {"LlamaForCausalLM": LLAMA}
_BY_MODEL_TYPE = {"llama": "LlamaForCausalLM"}  # a config saved without its model names no class


def identify(config: Mapping[str, Any]) -> tuple[Family, Architecture]:
    try:
        model_type = str(config.get("model_type"))
        name = (config.get("architectures") or [_BY_MODEL_TYPE.get(model_type, model_type)])[0]
        if name not in FAMILIES:
            supported = ", ".join(FAMILIES)
            raise StartupError(f"the architecture {name} is not supported; supported: {supported}")
        if quantization := config.get("quantization_config"):
            method = quantization.get("quant_method")
            raise StartupError(f"checkpoints quantised with {method} are not supported")
        arch = FAMILIES[name].describe(config)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"config.json holds a value of the wrong type: {error}") from None
    if arch.heads % arch.kv_heads:
        raise StartupError(
            f"config.json: {arch.kv_heads} KV heads do not divide {arch.heads} heads"
        )
    return FAMILIES[name], arch
