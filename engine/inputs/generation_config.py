"""Reads the operator's sampling defaults from generation_config.json and the flags."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...sampling.checks import check_integer
from ...sampling.errors import InvalidRequestError
from ...sampling.params import CONFIGURABLE, SamplingParams
from ..config import EngineConfig
from ..errors import StartupError, nearest
from ..loader.config_files import GENERATION_CONFIG, parse_json, read_end_tokens, read_json
from ..messages import SamplingDefaults

CAP = "max_new_tokens"
OVERRIDE = "--override-generation-config"
PRESETS: dict[str, dict[str, Any]] = {
    "none": {},
    "vllm": {},
    "tokenloom": {},
    "lmdeploy": {"temperature": 0.8, "top_k": 50},
}


def read_defaults(config: EngineConfig, model_folder: Path) -> SamplingDefaults:
    """For each key the override wins, then the file, then the built-in default."""
    mode, end_ids = config.generation_config, set()
    if mode in PRESETS:
        source, base = mode, PRESETS[mode]
    else:
        path = model_folder if mode == "auto" else Path(os.path.expanduser(mode))
        path = path / GENERATION_CONFIG if os.path.isdir(path) else path
        content = {} if mode == "auto" and not path.exists() else read_json(path)
        source, base = "file", _checked(content, str(path))
        end_ids = read_end_tokens(content, str(path))

    override = config.override_generation_config
    if isinstance(override, str):
        override = parse_json(override.removeprefix("\ufeff"), OVERRIDE)
    for key in override or ():
        if key not in (*CONFIGURABLE, CAP):
            raise StartupError(
                f"{OVERRIDE}: unknown key {key!r}; {nearest(key, (*CONFIGURABLE, CAP))}"
            )
    override = _checked(override or {}, OVERRIDE, with_cap=True)

    sources = dict.fromkeys(base, source) | dict.fromkeys(override, "override")
    if config.logprobs_mode is not None:
        sources["logprobs_mode"] = "flag"
    cap = override.pop(CAP, None)
    params = SamplingParams(**base | override, logprobs_mode=config.logprobs_mode)
    return SamplingDefaults(params, sources, cap, frozenset(end_ids))


def _checked(content: Mapping[str, Any], origin: str, *, with_cap: bool = False) -> dict[str, Any]:
    values = {key: content[key] for key in CONFIGURABLE if content.get(key) is not None}
    try:
        SamplingParams(**values)
        if with_cap and content.get(CAP) is not None:
            values[CAP] = check_integer(CAP, content[CAP], 1)
    except InvalidRequestError as error:
        raise StartupError(f"{origin}: {error}") from None
    return values
