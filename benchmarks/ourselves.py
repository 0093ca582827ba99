"""Measures what each feature costs, by running the engine with and without it at 16 clients.

Run from the repository's root: python -m benchmarks.ourselves [options http prefix sizes start]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from unittest.mock import patch

from huggingface_hub.constants import HF_HOME

from benchmarks.rounds import MODEL, alternate, run_parts, server, throughput
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams
from tokenloom.server.cli.client import RemoteClient
from tokenloom.server.cli.loadgen import Load

GREEDY = Load(sampling="greedy")


def random_ids(count: int) -> list[int]:
    return random.choices(range(1000, 20_000), k=count)


def engine_throughput(llm: LLM) -> float:
    """Return the output tokens a second for the `GREEDY` load, run without HTTP."""
    params = SamplingParams(temperature=0, max_tokens=GREEDY.output, ignore_eos=True)
    prompts = [random_ids(GREEDY.prompt) for _ in range(2 * GREEDY.clients)]
    started = time.perf_counter()
    results = llm.generate(prompts, params)
    return sum(len(r.choices[0].token_ids) for r in results) / (time.perf_counter() - started)


def options(rounds: int) -> None:
    with server() as remote:
        sides = {
            "greedy": partial(throughput, remote, GREEDY),
            "every option": partial(throughput, remote, Load(sampling="everything")),
            "top-p must search": partial(throughput, remote, Load(sampling="wide")),
            "half under a schema": partial(
                throughput, remote, Load(sampling="greedy", schema_every=2)
            ),
        }
        alternate("tokens a second", sides, rounds)


def http(rounds: int) -> None:
    with server() as remote, LLM(MODEL, max_num_seqs=GREEDY.clients) as llm:
        sides = {
            "the engine alone": partial(engine_throughput, llm),
            "over HTTP": partial(throughput, remote, GREEDY),
        }
        alternate("tokens a second", sides, rounds)


def first_token_seconds(remote: RemoteClient, prompt: list[int]) -> float:
    body, started = json.dumps({"prompt": prompt, "max_tokens": 1}), time.perf_counter()
    remote.call("/v1/completions", body.encode(), lambda line: None)
    return time.perf_counter() - started


def prefix(rounds: int) -> None:
    with server() as remote:
        first_token_seconds(remote, shared := random_ids(1500))
        sides = {
            "cached": lambda: first_token_seconds(remote, shared + random_ids(32)),
            "cold": lambda: first_token_seconds(remote, random_ids(1532)),
        }
        alternate("seconds to the first token, of 1,500 and 32 more", sides, rounds)


def sizes(rounds: int) -> None:
    def sized(cache: int, context: int) -> list[str]:
        return [f"--kv-cache-tokens={cache}", f"--max-model-len={context}"]

    with (
        server(*sized(8192, 800)) as usual,
        server(*sized(81_920, 800)) as large,
        server(*sized(8192, 8000)) as long,
    ):
        servers = {"usual": usual, "ten times the cache": large, "ten times the context": long}
        sides = {name: partial(throughput, remote, GREEDY) for name, remote in servers.items()}
        alternate("tokens a second", sides, rounds)


def start(rounds: int) -> None:
    def importing() -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import jax, flax.nnx, transformers"], check=True)
        return time.perf_counter() - started

    def starting(cache: str) -> float:
        started = time.perf_counter()
        with patch.dict(os.environ, XDG_CACHE_HOME=cache, HF_HOME=HF_HOME), server():
            return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as root:
        caches: list[str] = []

        def cold() -> float:
            caches.append(tempfile.mkdtemp(dir=root))
            return starting(caches[-1])

        sides = {"imports": importing, "cold": cold, "warm": lambda: starting(caches[0])}
        alternate("seconds to ready", sides, rounds)


if __name__ == "__main__":
    run_parts(__doc__, options, http, prefix, sizes, start)
