"""Chooses the page size, the KV cache's size and the shape buckets for a model on its devices."""

import logging
import os

from ..architecture import Architecture
from ..config import (
    ACCELERATOR_BATCH,
    ACCELERATOR_SHARE,
    CPU_BATCH,
    CPU_CACHE_BYTES,
    PAGE_SIZE,
    TPU_PAGE_SIZES,
    EngineConfig,
)
from ..errors import StartupError
from ..limits import Limits

logger = logging.getLogger(__name__)

WORKSPACE_BYTES = 10**9  # activations, logits and compiled programs
TPU_PAGE_TABLE_ENTRIES = 2**17  # the kernel keeps the page table in 1 MiB of scalar memory


class DoesNotFitError(StartupError):
    pass


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def set_gpu_share(config: EngineConfig) -> None:
    """Tells JAX how much of each GPU to take. It reads that once, when it first looks for one."""
    if config.gpu_memory_utilization is not None:
        os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to have both spellings
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(config.gpu_memory_utilization)


def _usable_share(config: EngineConfig, platform: str) -> float:
    """Of JAX's free memory. JAX has all of a TPU, and of a GPU only what `set_gpu_share` said."""
    if platform == "tpu":
        return config.gpu_memory_utilization or ACCELERATOR_SHARE
    return 1 if platform == "cpu" else ACCELERATOR_SHARE


def report_share(config: EngineConfig, platform: str, free: int) -> None:
    if (share := config.gpu_memory_utilization) is None:
        return
    if platform == "cpu":
        effect = "has no effect on a CPU, where --kv-cache-tokens sizes the cache"
    else:
        usable = gigabytes(free * _usable_share(config, platform))
        effect = f"leaves {usable} of each {platform.upper()} for the model and its cache"
    logger.info("--gpu-memory-utilization %g %s", share, effect)


def float32_fits(weight_bytes: int, free: int, devices: int) -> bool:
    """A CPU computes in float32 wherever that leaves room for the default KV cache."""
    return weight_bytes + CPU_CACHE_BYTES // devices + WORKSPACE_BYTES <= free


def _batch_limits(config: EngineConfig, platform: str) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs`, from the flags or the platform's defaults."""
    default_tokens, default_slots = CPU_BATCH if platform == "cpu" else ACCELERATOR_BATCH
    max_num_batched_tokens = config.max_num_batched_tokens or max(
        default_tokens, config.max_num_seqs or 0
    )
    return max_num_batched_tokens, min(config.max_num_seqs or default_slots, max_num_batched_tokens)


def _max_model_len(config: EngineConfig, arch: Architecture) -> int:
    context = config.max_model_len or arch.context_length
    if context > arch.context_length:
        raise StartupError(
            f"--max-model-len {context:,} exceeds the model's context of {arch.context_length:,}"
        )
    return context


def choose_page_size(config: EngineConfig, arch: Architecture, platform: str) -> int:
    if platform != "tpu" or config.attention_backend == "xla":
        return config.block_size or PAGE_SIZE
    slots, context = _batch_limits(config, platform)[1], _max_model_len(config, arch)
    for size in [config.block_size] if config.block_size else TPU_PAGE_SIZES:
        # Each row of the page table is padded to a multiple of 128 entries.
        if slots * _round_up(-(-context // size), 128) <= TPU_PAGE_TABLE_ENTRIES:
            return size
    raise DoesNotFitError(
        "the page table overflows a TPU's scalar memory; lower --max-num-seqs (1,024 at most) or "
        "--max-model-len, or leave --block-size unset"
    )


def choose_limits(
    config: EngineConfig,
    arch: Architecture,
    platform: str,
    *,
    native: bool,
    devices: int,
    weight_bytes: int,
    page_bytes: int,
    free: int,
) -> Limits:
    """Raises `DoesNotFitError`. All sizes are bytes on one device; a page spans every layer."""
    on_cpu, page_size = platform == "cpu", choose_page_size(config, arch, platform)
    max_num_batched_tokens, slots = _batch_limits(config, platform)
    context = _max_model_len(config, arch)

    # The sampler holds each slot's token counts, and a few copies of this device's rows of logits.
    sampler_bytes = 4 * arch.vocab_size * (slots + 5 * -(-slots // devices))
    fixed = weight_bytes + sampler_bytes + WORKSPACE_BYTES
    room = int(free * _usable_share(config, platform)) - fixed
    if config.kv_cache_tokens:
        pages = -(-config.kv_cache_tokens // page_size)
    else:
        pages = max(
            1, (min(room, CPU_CACHE_BYTES // devices) if on_cpu else room) // page_bytes - 1
        )
        pages = min(pages, slots * -(-arch.context_length // page_size))
    if (cache_bytes := (pages + 1) * page_bytes) > room:
        remedy = "lower --kv-cache-tokens"
        if room <= 2 * page_bytes:
            narrower = "--quantization int8, " * (config.quantization is None)
            narrower += "--dtype bfloat16, " * (config.dtype == "float32")
            if not on_cpu and config.gpu_memory_utilization:
                narrower += "a higher --gpu-memory-utilization, "
            remedy = f"try {narrower}a lower --max-num-seqs, or more devices"
        raise DoesNotFitError(
            f"not enough memory: weights ({gigabytes(weight_bytes)}), cache "
            f"({gigabytes(cache_bytes)}) and workspace ({gigabytes(fixed - weight_bytes)}) do not "
            f"fit in the {gigabytes(free)} free on each {platform.upper()}; {remedy}"
        )
    context = min(context, pages * page_size)
    max_num_batched_tokens = min(max_num_batched_tokens, max(slots, pages * page_size))
    # The CPU kernels skip padding, so they need few buckets.
    first_buckets = (1, 4, 8, 16, 32, 64, 128, 192, 256) if on_cpu else (16,)
    row_buckets = _buckets((1, 4, 16) if on_cpu else (8,), slots)
    return Limits(
        max_model_len=context,
        max_num_seqs=slots,
        max_num_batched_tokens=max_num_batched_tokens,
        page_size=page_size,
        num_pages=pages,
        token_buckets=_buckets((1, 4, 16, 64) if native else first_buckets, max_num_batched_tokens),
        # Row buckets round up to the device count, since sampling is sharded by row.
        row_buckets=tuple(sorted({_round_up(rows, devices) for rows in row_buckets})),
        prompt_logprobs_rows=_round_up(min(64 if on_cpu else 256, max_num_batched_tokens), devices),
    )


def warn_of_reduced_limits(config: EngineConfig, arch: Architecture, limits: Limits) -> None:
    if limits.max_num_seqs < (config.max_num_seqs or 0):
        logger.warning(
            "--max-num-batched-tokens lets only %d requests run at once", limits.max_num_seqs
        )
    if limits.max_model_len < _max_model_len(config, arch):
        logger.warning(
            "The cache limits the context to %d tokens; raise --kv-cache-tokens for more",
            limits.max_model_len,
        )


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _buckets(first: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """The sizes in `first`, then doublings, ending on exactly `limit`."""
    doublings = (first[-1] << shift for shift in range(1, limit.bit_length()))
    return (*(size for size in (*first, *doublings) if size < limit), limit)
