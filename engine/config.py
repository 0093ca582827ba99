"""The engine's settings, as users give them."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..sampling.errors import InvalidRequestError, check_boolean, check_integer, refuse
from ..sampling.params import LogprobsMode, check_logprobs_mode
from .errors import StartupError, nearest


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Each field is a flag of `tokenloom serve`. `None` is chosen from the model and the device."""

    model: str
    revision: str | None = None
    architecture: str | None = None  # a config.json, for random weights; only config files set it
    dtype: str = "auto"
    quantization: str | None = None
    load_format: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    tensor_parallel_size: int | None = None
    attention_backend: str = "auto"
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    step_timeout: int = 300
    profile_dir: str | None = None
    chat_template: str | None = None
    logprobs_mode: LogprobsMode | None = None
    generation_config: str = "auto"
    override_generation_config: str | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        try:
            for name, choices in _CHOICES.items():
                if (value := getattr(self, name)) is not None and value not in choices:
                    raise refuse(name, "one of " + ", ".join(choices), value)
            for name, most in _SIZES.items():
                if (size := getattr(self, name)) is not None:
                    object.__setattr__(self, name, check_integer(name, size, 1, most))
            for name in _TEXTS:
                if (text := getattr(self, name)) is not None:
                    object.__setattr__(self, name, _path_or_text(name, text))
            check_boolean("enable_prefix_caching", self.enable_prefix_caching)
            if self.logprobs_mode is not None:
                check_logprobs_mode("logprobs_mode", self.logprobs_mode)
            if not isinstance(override := self.override_generation_config, str | Mapping | None):
                raise refuse("override_generation_config", "a dict or its JSON", override)
        except InvalidRequestError as error:
            raise StartupError(error.message) from None

    @classmethod
    def from_settings(
        cls, model: str | os.PathLike[str], settings: dict[str, Any]
    ) -> "EngineConfig":
        known = [field.name for field in fields(cls)]
        for name in settings.keys() - known:
            raise StartupError(f"unknown setting {name!r}; {nearest(name, known)}")
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(model=os.fspath(model), **given)


_CHOICES = {
    "dtype": ("auto", "float32", "bfloat16"),
    "quantization": ("int8",),
    "attention_backend": ("auto", "xla", "cpu", "tpu", "gpu"),
    "load_format": ("auto", "safetensors", "dummy"),
}
_TEXTS = "revision", "architecture", "chat_template", "generation_config", "profile_dir"
_SIZES = {
    "block_size": 1024,
    "kv_cache_tokens": math.inf,
    "max_model_len": math.inf,
    "max_num_batched_tokens": math.inf,
    "max_num_seqs": math.inf,
    "step_timeout": math.inf,
    "tensor_parallel_size": math.inf,
}


def _path_or_text(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise refuse(name, "a string or a path", value)
    return text


@dataclass(frozen=True, kw_only=True)
class SliceConfig:
    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None


@dataclass(frozen=True)
class Numerics:
    dtype: str  # of the inputs to products, and of the cache
    platform: str  # chooses the form of each product
    int8: bool = False
    expert_kernel: bool = False  # `gpu_experts.py`
    native: bool = False  # the CPU kernels, whose arithmetic is float32 whatever the `dtype`
    stored_dtype: str | None = None  # of the matrices, where the CPU kernels keep a checkpoint's

    @property
    def weight_dtype(self) -> str:
        return self.stored_dtype or self.dtype
