"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...sampling.shapes import Array, Float, Int
from ..errors import StartupError

Rotation = tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]]


def read_frequencies(config: Mapping[str, Any], head_size: int) -> tuple[float, ...]:
    """From either spelling: `rope_parameters`, or `rope_scaling` and `rope_theta`."""
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise StartupError("config.json: partial_rotary_factor is not supported")
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    frequencies = 1 / np.float32(rope.get("rope_theta", 10_000)) ** exponents
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            unscaled = np.clip((turns - low) / (high - low), 0, 1)
            frequencies *= unscaled + (1 - unscaled) / rope["factor"]
        case other:
            raise StartupError(f"config.json: rotary scaling of type {other!r} is not supported")
    if not (np.isfinite(frequencies) & (frequencies > 0)).all():
        raise StartupError("config.json: rope_theta and its scaling must be positive numbers")
    return tuple(frequencies.tolist())


def rotation_at(positions: Int[Array, "tokens"], frequencies: tuple[float, ...]) -> Rotation:
    angles = positions[:, None, None].astype(jnp.float32) * np.asarray(frequencies, np.float32)
    return jnp.cos(angles), jnp.sin(angles)


def rotate(x: Float[Array, "tokens heads size"], rotation: Rotation) -> Array:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
