"""The host's work for a step of 256 running requests, which bounds the speed on an accelerator.

It is the CPU time of the engine's thread on a tiny model, less that inside JAX's dispatch.
Run from the repository's root: python -m benchmarks.host_work
"""

import json
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from tests import tiny
from tokenloom.engine import LLM
from tokenloom.engine.core.step import EngineCore
from tokenloom.engine.runner.executor import Executor
from tokenloom.sampling import SamplingParams
from tokenloom.server.cli.loadgen import SAMPLING

ROWS = 256


def time_steps(llm: LLM, options: dict[str, Any]) -> dict[str, float]:
    run, step = Executor.run, EngineCore.step
    marks, dispatch = [], 0.0

    def timed_run(*arguments: Any) -> Any:
        nonlocal dispatch
        started = time.thread_time()
        result = run(*arguments)
        dispatch += time.thread_time() - started
        return result

    def timed_step(core: EngineCore, deliver: Any) -> None:
        step(core, deliver)
        if core.stats.running == ROWS:
            marks.append((time.thread_time() - dispatch, dispatch))

    if "logit_bias" in options:  # at ids that the tiny model has
        options = options | {"logit_bias": dict.fromkeys(range(100, 132), -2)}
    prompts = [random.choices(range(10, 250), k=random.randint(4, 20)) for _ in range(ROWS)]
    with patch.object(Executor, "run", timed_run), patch.object(EngineCore, "step", timed_step):
        llm.generate(prompts, SamplingParams(**options, max_tokens=200, ignore_eos=True))
    return {
        name: round(1000 * statistics.median(b[i] - a[i] for a, b in pairwise(marks)), 2)
        for i, name in enumerate(["host_ms", "dispatch_ms"])
    }


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(tiny.byte_level(Path(folder)), max_num_seqs=ROWS, kv_cache_tokens=256 * ROWS) as llm,
    ):
        stopping = {
            "greedy with stop strings": SAMPLING["greedy"] | {"stop": ["\n\nUser:", "</s>"]}
        }
        for name, options in (SAMPLING | stopping).items():
            print(json.dumps({"sampling": name} | time_steps(llm, options)), flush=True)
