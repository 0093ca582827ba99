"""Reads the rotary frequencies and their scaling from config.json."""

import math

import numpy as np

from ..architecture import RotaryConfig
from ..errors import StartupError
from .family import Config, read_positive, read_size, refuse_if_set

ORIGINAL = "original_max_position_embeddings"


def read_rope_settings(config: Config) -> Config:
    """Collect the RoPE settings from `rope_parameters`, or `rope_scaling` and `rope_theta`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise StartupError("config.json: rope_parameters by layer type are not supported here")
    rope = {"rope_theta": 10_000, **config, **given}
    # Of this key alone, transformers prefers the copy that is outside the RoPE settings.
    original = config.get(ORIGINAL) or given.get(ORIGINAL, config["max_position_embeddings"])
    rope_type = given.get("rope_type", given.get("type", "default"))
    return rope | {ORIGINAL: original, "rope_type": rope_type}


def for_layer_type(config: Config, slides: bool) -> Config:
    """The config as one type of layer sees it, where `rope_parameters` has an entry for each."""
    by_type = config["rope_parameters"]
    if unknown := by_type.keys() - {"full_attention", "sliding_attention"}:
        raise StartupError(
            f"config.json: rope_parameters must be given by layer type, but has {min(unknown)!r}"
        )
    own = by_type["sliding_attention" if slides else "full_attention"]
    return {**config, "rope_parameters": own, "rope_scaling": None, ORIGINAL: None}


def read_rotary(config: Config, head_size: int, partial: bool = False) -> RotaryConfig:
    """`partial` says that the family applies `partial_rotary_factor`. Others refuse it."""
    rope = read_rope_settings(config)
    share, size = read_positive(rope, "partial_rotary_factor", 1), head_size
    if share > 1:
        raise StartupError(f"config.json: partial_rotary_factor must be at most 1, got {share}")
    if share != 1 and rope["rope_type"] != "proportional":
        if not partial:
            raise StartupError("config.json: partial_rotary_factor is not supported")
        size = int(head_size * share)
    if size % 2 or not size:
        raise StartupError(f"config.json: rotary heads need an even head_dim, got {size}")
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    frequencies = 1 / np.float32(read_positive(rope, "rope_theta")) ** exponents
    scale = 1.0
    match rope["rope_type"]:
        case "default":
            return RotaryConfig(tuple(frequencies.tolist()))
        case "proportional":  # the pairs span the whole head, and the slow ones do not turn
            frequencies[int(share * size // 2) :] = 0
            return RotaryConfig(tuple((frequencies / read_positive(rope, "factor", 1)).tolist()))
        case "longrope":
            refuse_if_set(rope, "short_mscale", "long_mscale")  # transformers would drop them
            short, long = (_stretch(frequencies, rope, f"{n}_factor") for n in ("short", "long"))
            return RotaryConfig(short, _longrope_scale(rope), long)
        case "linear":
            unscaled = 0.0
        case "llama3":
            rotations = read_positive(rope, ORIGINAL) * frequencies / (2 * math.pi)
            low, high = (read_positive(rope, f"{end}_freq_factor") for end in ("low", "high"))
            unscaled = _ramp(rotations, low, high)
        case "yarn":
            unscaled, scale = _yarn_blend(rope, size), _yarn_scale(rope)
        case other:
            raise StartupError(f"config.json: rotary scaling of type {other!r} is not supported")
    frequencies *= unscaled + (1 - unscaled) / read_positive(rope, "factor")
    return RotaryConfig(tuple(frequencies.tolist()), scale)


def read_context(config: Config) -> int:
    """Return the context length, extended by the factor of linear or YaRN scaling.

    Model cards tell users to add that scaling, and leave `max_position_embeddings` as it was.
    """
    rope, stated = read_rope_settings(config), read_size(config, "max_position_embeddings")
    if rope["rope_type"] == "linear":
        original = stated
    elif rope["rope_type"] == "yarn" and rope[ORIGINAL] <= stated:
        original = read_positive(rope, ORIGINAL)
    else:
        return stated
    return max(stated, int(original * read_positive(rope, "factor")))


def read_rotary_switch(config: Config) -> int | None:
    """Return the length beyond which LongRoPE gives a whole sequence its long frequencies."""
    rope = read_rope_settings(config)
    return read_size(rope, ORIGINAL) if rope["rope_type"] == "longrope" else None


def _stretch(frequencies: np.ndarray, rope: Config, key: str) -> tuple[float, ...]:
    factors = rope.get(key)
    if not isinstance(factors, list) or len(factors) != len(frequencies):
        raise StartupError(f"config.json: longrope needs {len(frequencies)} numbers in {key}")
    divisors = np.array([read_positive({key: factor}, key) for factor in factors], np.float32)
    return tuple((frequencies / divisors).tolist())


def _longrope_scale(rope: Config) -> float:
    original = read_size(rope, ORIGINAL)
    factor = read_positive(rope, "factor", read_size(rope, "max_position_embeddings") / original)
    return read_positive(rope, "attention_factor", (1 + math.log(max(1, factor), original)) ** 0.5)


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / (end - start or 1e-3), 0, 1)


def _yarn_blend(rope: Config, head_size: int) -> np.ndarray:
    """Return how much of each frequency YaRN leaves unscaled.

    That is 1 for pairs that rotate often within the original context, and falls to 0 for slow ones.
    """

    def correction_dim(rotations: float) -> float:
        period = read_positive(rope, ORIGINAL) / (2 * math.pi * rotations)
        return head_size / 2 * math.log(period, rope["rope_theta"])

    fast = correction_dim(rope.get("beta_fast") or 32)
    slow = correction_dim(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    return 1 - _ramp(np.arange(head_size // 2), max(fast, 0), min(slow, head_size - 1))


def _yarn_scale(rope: Config) -> float:
    growth = 0.1 * math.log(max(1, read_positive(rope, "factor")))
    usual = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return read_positive(rope, "attention_factor", usual)
