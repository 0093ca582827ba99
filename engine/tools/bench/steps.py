"""Times the real engine's steps, from the moments at which it delivers their tokens."""

import math
import random
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

from ....sampling.errors import InvalidRequestError
from ....sampling.params import SamplingParams
from ...config import EngineConfig
from ...distributed.devices import find_devices, set_gpu_share
from ...engine import Engine, start_engine
from ...errors import StartupError
from ...inputs.processor import InputProcessor
from ...messages import EngineOutput, EngineRequest
from ...models.tensors import specs
from ...runner.layout import ModelLayout
from ..roofline import decode_bytes
from .ceilings import Ceilings, measure_ceilings
from .drafts import FixedPlanner, fix_drafts
from .sampler import sampler_seconds

Options = Mapping[str, Any]


def bench_engine(
    config: EngineConfig,
    rows: Sequence[int],
    context: int,
    steps: int,
    sampling: Mapping[str, Options],
) -> Iterator[dict[str, Any]]:
    """Yields a record for the device, for prefill, and for each batch size and `sampling`.

    With speculation, each of the latter is followed by some for steps with drafts.
    """
    set_gpu_share(config)
    device = find_devices()[0]
    ceilings = measure_ceilings()
    with closing(start_engine(config)) as engine:
        layout = engine.layout
        planner = fix_drafts(engine) if layout.limits.max_drafts else None
        yield {
            "device": f"{layout.mesh.size} x {device.device_kind}",
            "attention": type(layout.backend).__name__,
            "read_gb_per_s": round(ceilings.bandwidth / 1e9, 1),
            "matmul_gflops": round(ceilings.matmul_rates[layout.numerics.dtype] / 1e9),
        }
        yield bench_prefill(engine, ceilings, context)
        for size in rows:
            for name, options in sampling.items():
                record = bench_decode(engine, ceilings, size, context, steps, options)
                sampler_ms = 1000 * sampler_seconds(layout, size, options)
                yield {
                    "decode_rows": size,
                    "sampling": name,
                    **record,
                    "sampler_ms": round(sampler_ms, 3),
                    "sampler_share_of_step": round(sampler_ms / record["step_ms"], 3),
                }
                if planner:
                    for each in bench_drafts(engine, planner, size, context, steps, options):
                        each["times_plain"] = round(each["step_ms"] / record["step_ms"], 2)
                        yield {"decode_rows": size, "sampling": name, **each}


def bench_prefill(engine: Engine, ceilings: Ceilings, context: int) -> dict[str, Any]:
    layout, numerics = engine.layout, engine.layout.numerics
    count = max(3, 4 * layout.limits.max_num_batched_tokens // context)
    requests = _requests(engine, count, context, {"temperature": 0, "max_tokens": 1})
    started = time.perf_counter()
    _run(engine, requests, count, 0)
    speed = count * context / (time.perf_counter() - started)
    record: dict[str, Any] = {"prefill_context": context, "tokens_per_s": round(speed)}
    if not (numerics.int8 and numerics.platform == "cpu"):  # it multiplies integers
        rate = ceilings.matmul_rates[numerics.dtype] * layout.mesh.size
        record["share_of_matmul_rate"] = round(speed * _operations_per_token(layout) / rate, 2)
    return record


def bench_decode(
    engine: Engine, ceilings: Ceilings, rows: int, context: int, steps: int, options: Options
) -> dict[str, Any]:
    step, host, length = _time_decoding(engine, rows, context, steps, options)
    limit = decode_bytes(engine.layout, rows, length) / ceilings.bandwidth
    return {
        "mean_context": length,
        "step_ms": round(1000 * step, 2),
        "limit_ms": round(1000 * limit, 2),
        "times_limit": round(step / limit, 2),
        "thread_ms": round(1000 * host, 2),
        "tokens_per_s": round(rows / step, 1),
    }


def bench_drafts(
    engine: Engine, planner: FixedPlanner, rows: int, context: int, steps: int, options: Options
) -> Iterator[dict[str, Any]]:
    """Times steps in which each row has 1, 2, 4 and so on drafts, as far as a step has room.

    `drafts_made` is the mean that a row really had, over the steps in which it had any.
    """
    most = min(engine.layout.limits.max_drafts, planner.most_rows // rows - 1)
    for drafts in sorted({min(1 << shift, most) for shift in range(most.bit_length() + 1)} - {0}):
        planner.drafts, before = drafts, engine.client.stats()
        step, host, length = _time_decoding(engine, rows, context, steps, options, drafts)
        planner.drafts, after = 0, engine.client.stats()
        made = (after.draft_tokens - before.draft_tokens) / max(1, after.drafts - before.drafts)
        yield {
            "drafts": drafts,
            "drafts_made": round(made, 1),
            "mean_context": length,
            "step_ms": round(1000 * step, 2),
            "thread_ms": round(1000 * host, 2),
        }


def _operations_per_token(layout: ModelLayout) -> float:
    """Counts the layers' matrices. Attention is left out, so the share of the rate errs low."""
    arch = layout.arch
    chosen = arch.moe.experts_per_token / arch.moe.experts if arch.moe else 1
    return 2 * sum(
        math.prod(spec.shape) * (chosen if spec.axes[0] == "experts" else 1)
        for kind in arch.layers
        for spec in specs(arch, kind).values()
        if spec.is_large and spec.axes[0] != "vocab"  # an embedding is only looked up
    )


def _requests(engine: Engine, count: int, length: int, options: Options) -> list[EngineRequest]:
    """The prompts are random, so that the prefix cache is of no help."""
    params, ids = (
        SamplingParams(**options, ignore_eos=True),
        range(engine.client.info().vocabulary.usable),
    )
    try:
        prompts = [random.choices(ids, k=length) for _ in range(count)]
        return [*InputProcessor(engine.client, engine.tokenizer).prepare(prompts, [params] * count)]
    except InvalidRequestError as error:
        raise StartupError(f"--context is too long: {error}") from None


def _time_decoding(
    engine: Engine, rows: int, context: int, steps: int, options: Options, drafts: int = 0
) -> tuple[float, float, int]:
    """Returns a step's median wall time and engine-thread CPU time, and the mean context."""
    limits = engine.layout.limits
    # The first rows decode while the last are still prefilled.
    length = steps + 3 + 2 * -(-rows * context // max(1, limits.max_num_batched_tokens - rows + 1))
    length *= 1 + drafts  # all may be accepted
    if rows > min(limits.max_num_seqs, limits.requests_at(context + length + limits.page_size)):
        raise StartupError(
            f"{rows} rows of {context + length:,} tokens cannot run at once; raise --max-num-seqs, "
            "--max-num-batched-tokens or --kv-cache-tokens, or lower --rows or --context"
        )
    requests = _requests(engine, rows, context, {**options, "max_tokens": length})
    marks = _run(engine, requests, rows * length, steps + 1)
    clock, thread = (statistics.median(b[i] - a[i] for a, b in pairwise(marks)) for i in (0, 1))
    return clock, thread, context + int(marks[len(marks) // 2][2]) // rows


def _run(
    engine: Engine, requests: list[EngineRequest], tokens: int, full_steps: int
) -> list[tuple[float, float, float]]:
    """Runs until `tokens` have come, or until `full_steps` steps have served every request.

    Returns the wall time, the engine thread's CPU time and the token count at each such step.
    """
    marks, errors, done, seen = [], [], threading.Event(), 0

    def note(outputs: list[EngineOutput]) -> None:
        nonlocal seen
        seen += sum(output.token_id is not None for output in outputs)
        errors.extend(each.ending.error for each in outputs if each.ending and each.ending.error)
        if len({output.request_id for output in outputs}) == len(requests):
            marks.append((time.perf_counter(), time.thread_time(), seen))
        if errors or seen == tokens or 0 < full_steps <= len(marks):
            done.set()

    engine.client.submit(requests, note)
    done.wait()
    engine.client.abort([request.id for request in requests])
    if errors:
        raise StartupError(f"a request failed: {errors[0]}")
    return marks
