"""Chooses the dtype, the cache's size and the shape buckets for a model on a device."""

import logging

from .config import EngineConfig, Limits
from .errors import StartupError
from .models.architecture import Architecture

logger = logging.getLogger(__name__)

CPU_CACHE_BYTES = 2 * 10**9
WORKSPACE_BYTES = 10**9  # activations, logits and compiled programs
ACCELERATOR_SHARE = 0.9


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def choose_dtype(config: EngineConfig, platform: str, parameters: int, free: int) -> str:
    if config.dtype != "auto":
        return config.dtype
    # A CPU multiplies faster in float32, so it takes that wherever there is room.
    fits = 4 * parameters + CPU_CACHE_BYTES + WORKSPACE_BYTES <= free
    return "float32" if platform == "cpu" and fits else "bfloat16"


def choose_limits(
    config: EngineConfig,
    arch: Architecture,
    platform: str,
    *,
    weight_bytes: int,
    page_bytes: int,
    free: int,
) -> Limits:
    on_cpu, page_size = platform == "cpu", config.block_size
    step_tokens = config.max_num_batched_tokens or max(
        256 if on_cpu else 2048, config.max_num_seqs or 0
    )
    slots = config.max_num_seqs or min(32 if on_cpu else 256, step_tokens)
    if slots > step_tokens:
        logger.warning("--max-num-batched-tokens lets only %d requests run at once", step_tokens)
        slots = step_tokens
    context = config.max_model_len or arch.context_length
    if context > arch.context_length:
        raise StartupError(
            f"--max-model-len {context:,} exceeds the model's context of {arch.context_length:,}"
        )

    sampler_bytes = 4 * arch.vocab_size * slots * 6  # the counts, and a few copies of the logits
    fixed = weight_bytes + sampler_bytes + WORKSPACE_BYTES
    room = int(free * (1 if on_cpu else ACCELERATOR_SHARE)) - fixed
    if config.kv_cache_tokens:
        pages = -(-config.kv_cache_tokens // page_size)
    else:
        pages = max(1, (min(room, CPU_CACHE_BYTES) if on_cpu else room) // page_bytes - 1)
        pages = min(pages, slots * -(-arch.context_length // page_size))
    if (cache_bytes := (pages + 1) * page_bytes) > room:
        remedy = (
            "lower --kv-cache-tokens"
            if room > 2 * page_bytes
            else "try --dtype bfloat16, a lower --max-num-seqs or a smaller model"
        )
        raise StartupError(
            f"not enough memory: weights ({gigabytes(weight_bytes)}), cache "
            f"({gigabytes(cache_bytes)}) and workspace ({gigabytes(fixed - weight_bytes)}) do not "
            f"fit in the {gigabytes(free)} free on the {platform}; {remedy}"
        )
    if context > pages * page_size:
        context = pages * page_size
        logger.warning(
            "The cache limits the context to %d tokens; raise --kv-cache-tokens for more", context
        )
    step_tokens = min(step_tokens, max(slots, pages * page_size))
    return Limits(
        context=context,
        slots=slots,
        step_tokens=step_tokens,
        page_size=page_size,
        pages=pages,
        token_buckets=_buckets(
            (1, 4, 8, 16, 32, 64, 128, 192, 256) if on_cpu else (16,), step_tokens
        ),
        row_buckets=_buckets((1, 4, 16) if on_cpu else (8,), slots),
        score_rows=min(64 if on_cpu else 256, step_tokens),
    )


def _buckets(first: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """The sizes in `first`, then doublings, ending on exactly `limit`."""
    doublings = (first[-1] << shift for shift in range(1, limit.bit_length()))
    return (*(size for size in (*first, *doublings) if size < limit), limit)
