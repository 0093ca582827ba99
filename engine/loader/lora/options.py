"""Reads adapter_config.json, and refuses each option that would change the result unseen."""

import math
import re
from pathlib import Path
from typing import Any

from ...errors import StartupError
from ..config_files import ADAPTER_CONFIG, read_json

# These are applied, or only say where the saved tensors are, or matter only in training.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "auto_mapping", "inference_mode"),
    *("eva_config", "megatron_config", "runtime_config"),
    # These initialise an adapter. `init_lora_weights` says whether that changes the base model.
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class AdapterOptions:
    def __init__(self, folder: Path) -> None:
        self._config = config = read_json(folder / ADAPTER_CONFIG)
        for key, value in config.items():
            # An option that is a number or a name only tunes a feature that another turns on.
            turns_on = bool(value) and isinstance(value, bool | list | dict)
            is_harmless = key in _UNDERSTOOD or not turns_on
            if not (value in _ONLY_VALUES[key] if key in _ONLY_VALUES else is_harmless):
                raise StartupError(
                    f"{ADAPTER_CONFIG}: {key} = {value!r} is not supported; merge the adapter into "
                    "its base with peft, and serve that"
                )

    @property
    def base(self) -> tuple[str, str | None]:
        """The base model, and its revision."""
        name = self._config.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise StartupError(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
        return name, self._config.get("revision")

    def scale(self, module: str, rank: int) -> float:
        """`module` is transformers' name of the module or parameter that is adapted."""
        patterns = self._config.get("alpha_pattern") or {}
        try:
            matching = (each for each in patterns if re.match(rf"(.*\.)?({each})$", module))
            alpha = patterns.get(next(matching, module), self._config.get("lora_alpha", 8))
            return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        except (re.error, TypeError, AttributeError) as error:
            reason = f"lora_alpha or alpha_pattern cannot be used: {error}"
            raise StartupError(f"{ADAPTER_CONFIG}: {reason}") from None
