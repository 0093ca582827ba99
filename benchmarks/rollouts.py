"""Measures what a trainer relies on: weight updates, adapters and batch invariance.

Run from the repository's root: python -m benchmarks.rollouts [update lora invariance]
"""

import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from transformers import AutoModelForCausalLM

from benchmarks.ourselves import GREEDY, engine_throughput, random_ids
from benchmarks.rounds import MODEL, alternate, run_parts, server
from tests.adapters import save_adapter
from tests.reference import Reference
from tokenloom.engine import LLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.sampling import SamplingParams
from tokenloom.server.cli.client import RemoteClient
from tokenloom.server.cli.loadgen import run_load

UPDATES, ADAPTERS = 100, 4


def resident_megabytes() -> int:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1000


def update(rounds: int) -> None:
    """A trainer's float32 arrays, against starting again with every program in the cache."""

    def restart() -> float:
        started = time.perf_counter()
        with server():
            return time.perf_counter() - started

    def rebuild() -> float:
        started = time.perf_counter()
        with LLM(MODEL):
            return time.perf_counter() - started

    def updating() -> float:
        started = time.perf_counter()
        llm.update_weights(weights)
        return time.perf_counter() - started

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    weights = {name: jnp.array(x.detach().numpy()) for name, x in model.named_parameters()}
    del model
    with LLM(MODEL) as llm:
        restart()  # fills the cache
        sides = {"an update": updating, "a warm restart": restart, "a second LLM": rebuild}
        alternate("seconds", sides, rounds)
        compiled, memory = compilation_count(), {}
        for count in range(1, UPDATES + 1):
            llm.update_weights(weights)
            llm.generate([random_ids(8)], SamplingParams(max_tokens=2))
            if count in (1, 10, 50, UPDATES):
                on_device = sum(array.nbytes for array in jax.live_arrays()) // 10**6
                memory[count] = {"resident": resident_megabytes(), "arrays": on_device}
        record = {"title": "MB after so many updates", **memory}
        print(json.dumps(record | {"compilations": compilation_count() - compiled}), flush=True)


def shared_throughput(remote: RemoteClient, models: list[str]) -> float:
    """The output tokens a second of `GREEDY`'s clients, which are divided among the models."""
    load, started = replace(GREEDY, clients=GREEDY.clients // len(models)), time.perf_counter()
    with ThreadPoolExecutor(len(models)) as pool:
        runs = list(pool.map(lambda model: run_load(remote, model, load), models))
    return sum(run["requests"] for run in runs) * load.output / (time.perf_counter() - started)


def lora(rounds: int) -> None:
    """Adapters of rank 16 on every layer's seven projections, against a server with no LoRA."""
    with tempfile.TemporaryDirectory() as folder:
        base, names = Reference(MODEL), [f"adapter{index}" for index in range(ADAPTERS)]
        for seed, name in enumerate(names):
            save_adapter(base, Path(folder, name), seed, strength=0.02, r=16)
        modules = [f"{name}={Path(folder, name)}" for name in names]
        with server() as plain, server("--lora-modules", *modules) as adapted:
            sides = {
                "no LoRA": partial(shared_throughput, plain, ["m"] * ADAPTERS),
                "four adapters": partial(shared_throughput, adapted, names),
                "its base model": partial(shared_throughput, adapted, ["m"] * ADAPTERS),
            }
            alternate("tokens a second", sides, rounds)


def invariance(rounds: int) -> None:
    """On the XLA backend, since the CPU kernels are always invariant."""

    def alone(llm: LLM) -> float:
        started = time.perf_counter()
        llm.generate([random_ids(16)], SamplingParams(max_tokens=64, ignore_eos=True))
        return 64 / (time.perf_counter() - started)

    start = partial(LLM, MODEL, attention_backend="xla", max_num_seqs=GREEDY.clients)
    with start() as plain, start(batch_invariant=True) as invariant:
        for title, measure in ("16 requests", engine_throughput), ("1 request", alone):
            sides = {"plain": partial(measure, plain), "invariant": partial(measure, invariant)}
            alternate(f"tokens a second, {title}", sides, rounds)


if __name__ == "__main__":
    run_parts(__doc__, update, lora, invariance)
