import random
import time
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import jax
import numpy as np
import pytest

from tokenloom.engine.kernels.cpu.build import find_compiler
from tokenloom.sampling import SamplingParams
from tokenloom.server import cli

# On a CPU, "auto" is the native kernels, which share almost no code with the XLA path.
each_path = pytest.mark.parametrize("backend", ["auto", "xla"])
each_path_xla_slow = pytest.mark.parametrize(
    "backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)]
)
needs_cpu_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not find_compiler(), reason="needs a CPU and a C++ compiler"
)


def run_in_process(*arguments):
    with patch.object(cli, "log_to_stderr"), patch("signal.signal"):  # pytest keeps both
        cli.main(list(map(str, arguments)))


def greedy(max_tokens=12, **options):
    options = {"temperature": 0, "ignore_eos": True, "top_logprobs": 5} | options
    return SamplingParams(max_tokens=max_tokens, **options)


def random_prompts(seed, lengths, ids=range(5, 340)):
    rng = random.Random(seed)
    return [rng.choices(ids, k=length) for length in lengths]


def tokens_of(results):
    return [choice.token_ids for result in results for choice in result.choices]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def assert_nothing_is_held(llm):
    core = llm._client.core
    wait_until(lambda: not core.busy)
    scheduler = core.scheduler
    assert not scheduler.running
    assert not scheduler.waiting
    assert all(pool.available == pool.size for pool in scheduler.kv_cache.all_pools)


@contextmanager
def running_out_of_pages(llm, every=7):
    """Refuses a decode its page now and then, so that any kind of cache preempts."""
    cache, calls = llm._client.core.scheduler.kv_cache, count(1)
    reserve, before = cache.reserve, llm._client.stats().preemptions

    def refusing(sequence, end):
        return not (sequence.in_flight and next(calls) % every == 0) and reserve(sequence, end)

    with patch.object(cache, "reserve", refusing):
        yield
    assert llm._client.stats().preemptions > before


def fill_cache_with_nan(llm):
    """All ones is NaN in every float format."""

    def ones(array):
        bits = np.full((*array.shape, array.dtype.itemsize), 255, np.uint8)
        return jax.device_put(bits.view(array.dtype)[..., 0], array.sharding)

    executor = llm._client.core.runner.executor
    executor.caches = jax.tree.map(ones, executor.caches)


def slow(*values):
    """A case of a parametrised test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
