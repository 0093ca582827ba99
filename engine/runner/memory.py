"""Chooses the page size, the KV cache's size and the shape buckets for a model on its devices."""

import logging

from ..architecture import Architecture
from ..config import (
    ACCELERATOR_BATCH,
    ACCELERATOR_INVARIANT_BATCH,
    CPU_BATCH,
    CPU_CACHE_BYTES,
    CPU_INVARIANT_BATCH,
    PAGE_SIZE,
    TPU_PAGE_SIZES,
    BatchSize,
    EngineConfig,
    Numerics,
)
from ..errors import StartupError
from ..kernels.tiling import round_up
from ..limits import Limits
from ..models.tensors import count_weights
from .cache_size import CacheCosts, size_cache

logger = logging.getLogger(__name__)

WORKSPACE_BYTES = 10**9  # compiled programs, the autotuner, and all that is not counted by shape
# Beyond about this many rows a step is bound by arithmetic, so drafts have nothing to gain.
CPU_VERIFIED_ROWS, ACCELERATOR_VERIFIED_ROWS = 32, 256
TPU_PAGE_TABLE_ENTRIES = 2**17  # the kernel keeps the page table in 1 MiB of scalar memory


class DoesNotFitError(StartupError):
    pass


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB"


def report_share(config: EngineConfig, platform: str, free: int) -> None:
    if platform != "cpu":
        logger.info(
            "Memory: %s of each %s is for the model and its cache",
            gigabytes(free),
            platform.upper(),
        )
    elif (share := config.gpu_memory_utilization) is not None:
        logger.info(
            "--gpu-memory-utilization %g has no effect on a CPU, where --kv-cache-tokens sizes "
            "the cache",
            share,
        )


def forward_temporaries(arch: Architecture, tokens: int, devices: int) -> int:
    """Estimates the bytes that one device of an accelerator needs within a forward pass.

    Layers reuse each other's buffers, so the widest stage of one layer decides.
    """
    blocks = {block for kind in arch.layers for block in (kind.mixer, kind.mlp)}
    widest = max(block.temporaries(arch, devices) for block in blocks)
    return tokens * (widest + 3 * 4 * arch.hidden_size)  # and copies of the residual stream


def sampler_temporaries(arch: Architecture, rows: int, devices: int) -> int:
    """Estimates the bytes that one device needs to sample: a few copies of its rows of logits."""
    return 5 * 4 * arch.vocab_size * -(-rows // devices)


def _workspace(
    arch: Architecture,
    platform: str,
    tokens: int,
    rows: int,
    devices: int,
    drafter: Architecture | None,
) -> int:
    """The bytes that one device needs besides the weights and the cache."""
    token_counts = 4 * arch.vocab_size * rows
    size = WORKSPACE_BYTES + token_counts + sampler_temporaries(arch, rows, devices)
    if platform != "cpu":
        size += forward_temporaries(arch, tokens, devices)
        if drafter:  # the hidden states that pass between the model and its drafter
            size += 4 * 4 * tokens * max(arch.hidden_size, drafter.hidden_size)
    if platform == "gpu":
        # Loading leaves a hole in the pool where the last layer's unfused tensors were. It is too
        # small for a layer's cache, and XLA never compacts a GPU's pool.
        size += 2 * max(count_weights(arch, kind) for kind in set(arch.layers)) // devices
    return size


def float32_fits(weight_bytes: int, free: int, devices: int) -> bool:
    """A CPU computes in float32 wherever that leaves room for the default KV cache."""
    return weight_bytes + CPU_CACHE_BYTES // devices + WORKSPACE_BYTES <= free


def _default_batch(platform: str, invariant: bool) -> BatchSize:
    if platform == "cpu":
        return CPU_INVARIANT_BATCH if invariant else CPU_BATCH
    return ACCELERATOR_INVARIANT_BATCH if invariant else ACCELERATOR_BATCH


def _batch_limits(config: EngineConfig, platform: str, invariant: bool) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs`, from the flags or the platform's defaults."""
    default_tokens, default_slots = _default_batch(platform, invariant)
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
    slots, context = (
        _batch_limits(config, platform, config.batch_invariant)[1],
        _max_model_len(config, arch),
    )
    for size in [config.block_size] if config.block_size else TPU_PAGE_SIZES:
        # Each row of the page table is padded to a multiple of 128 entries.
        if slots * round_up(-(-context // size), 128) <= TPU_PAGE_TABLE_ENTRIES:
            return size
    raise DoesNotFitError(
        "the page table overflows a TPU's scalar memory; lower --max-num-seqs (1,024 at most) or "
        "--max-model-len, or leave --block-size unset"
    )


def choose_limits(
    config: EngineConfig,
    arch: Architecture,
    numerics: Numerics,
    *,
    devices: int,
    weight_bytes: int,
    costs: CacheCosts,
    free: int,
    drafter: Architecture | None = None,
) -> Limits:
    """Raises `DoesNotFitError`. All sizes are bytes on one device."""
    platform, native, invariant = numerics.platform, numerics.native, numerics.batch_invariant
    on_cpu, page_size = platform == "cpu", costs.page_size
    max_num_batched_tokens, slots = _batch_limits(config, platform, invariant)
    context = _max_model_len(config, arch)

    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    if drafts >= max_num_batched_tokens:
        raise StartupError(
            f"{drafts} speculative tokens need a --max-num-batched-tokens of at least {drafts + 1}"
        )
    verified = max(CPU_VERIFIED_ROWS if on_cpu else ACCELERATOR_VERIFIED_ROWS, 1 + drafts)
    rows = max(slots, min(slots * (1 + drafts), verified, max_num_batched_tokens))

    least = _default_batch(platform, invariant) if invariant else BatchSize(0, 0)
    padded = BatchSize(max(max_num_batched_tokens, least.tokens), max(rows, least.seqs))
    fixed = weight_bytes + _workspace(arch, platform, *padded, devices, drafter)
    room = free - fixed
    budget = min(room, CPU_CACHE_BYTES // devices) if on_cpu else room
    if config.kv_cache_tokens:  # recurrent state comes on top of the pages that were asked for
        budget = min(room, budget + config.kv_cache_tokens * costs.token_bytes)
    cache = size_cache(
        costs,
        budget,
        tokens=config.kv_cache_tokens,
        context=context,
        promised=config.max_model_len is not None,
        longest=arch.context_length,
        slots=slots,
        chunk=max_num_batched_tokens,
        drafts=drafts,
    )
    if cache.bytes > room:
        remedy = "lower --kv-cache-tokens"
        if not config.kv_cache_tokens or room <= 2 * sum(costs.page_bytes) + 3 * costs.entry_bytes:
            narrower = "--quantization int8, " * (not any(kind.methods for kind in arch.layers))
            narrower += "--dtype bfloat16, " * (config.dtype == "float32")
            if not on_cpu:
                narrower += "a higher --gpu-memory-utilization, "
            remedy = f"try {narrower}a lower --max-num-seqs, or more devices"
        raise DoesNotFitError(
            f"not enough memory: weights ({gigabytes(weight_bytes)}), cache "
            f"({gigabytes(cache.bytes)}) and workspace ({gigabytes(fixed - weight_bytes)}) do not "
            f"fit in the {gigabytes(free)} that can be used on each {platform.upper()}; {remedy}"
        )
    context = cache.context
    most_tokens = sum(cache.pools) * page_size or max_num_batched_tokens
    max_num_batched_tokens = min(max_num_batched_tokens, max(slots, most_tokens, drafts + 1))
    switch = arch.rotary_switch
    # The CPU kernels skip padding, so they need few buckets.
    first_buckets = (1, 4, 8, 16, 32, 64, 128, 192, 256) if on_cpu else (16,)
    first_rows = ((1, 4, 8, 16) if drafts else (1, 4, 16)) if on_cpu else (8,)
    row_buckets = _buckets(first_rows, min(rows, max_num_batched_tokens))
    token_buckets = _buckets((1, 4, 16, 64) if native else first_buckets, max_num_batched_tokens)
    scored_rows = min(64 if on_cpu else 256, max_num_batched_tokens)
    if invariant:
        # XLA chooses kernels and fusions by shape, so every step has one shape. Sampling and
        # scoring share theirs, so that the LM head rounds alike in both.
        token_buckets, row_buckets, scored_rows = (padded.tokens,), (padded.seqs,), padded.seqs
    return Limits(
        max_model_len=context,
        max_num_seqs=slots,
        max_num_batched_tokens=max_num_batched_tokens,
        page_size=page_size,
        pool_sizes=cache.pools,
        tables=costs.tables,
        state_entries=cache.entries,
        rotary_switch=switch if switch and switch < context else None,
        max_drafts=drafts,
        token_buckets=token_buckets,
        # Row buckets round up to the device count, since sampling is sharded by row.
        row_buckets=tuple(sorted({round_up(rows, devices) for rows in row_buckets})),
        prompt_logprobs_rows=round_up(scored_rows, devices),
    )


def warn_of_reduced_limits(config: EngineConfig, arch: Architecture, limits: Limits) -> None:
    if limits.max_num_seqs < (config.max_num_seqs or 0):
        logger.warning(
            "--max-num-batched-tokens lets only %d requests run at once", limits.max_num_seqs
        )
    if 0 < limits.state_entries < limits.max_num_seqs:
        logger.warning(
            "The cache has recurrent state for only %d requests at once; for more, lower "
            "--max-model-len or --kv-cache-tokens, or use --kv-cache-dtype fp8",
            limits.state_entries,
        )
    if limits.max_model_len < _max_model_len(config, arch):
        logger.warning(
            "The cache limits the context to %d tokens; raise --kv-cache-tokens for more",
            limits.max_model_len,
        )


def _buckets(first: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """The sizes in `first`, then doublings, ending on exactly `limit`."""
    doublings = (first[-1] << shift for shift in range(1, limit.bit_length()))
    return (*(size for size in (*first, *doublings) if size < limit), limit)
