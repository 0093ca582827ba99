"""`tokenloom`, with a stand-in for the device: a step takes STEP_MS, and uses no processor.

All the rest is real: the scheduler, the packing of steps, the tokenizer, the messages and HTTP.
With the argument "replica" first, this is a replica's process.
"""

import os
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np

from tokenloom.engine.runner.executor import Command, Executor
from tokenloom.engine.runner.model_runner import ModelRunner
from tokenloom.sampling.ops.logprobs import TokenLogprobs
from tokenloom.sampling.ops.sampler import Sampled

STEP_SECONDS = float(os.environ["STEP_MS"]) / 1000
IDS = range(1000, 20_000)  # ordinary words, in the vocabulary of SmolLM2


class Tokens:
    """As a JAX array does, it makes its reader wait for the step."""

    def __init__(self, values: np.ndarray, ready_at: float) -> None:
        self._values, self._ready_at = values, ready_at

    def copy_to_host_async(self) -> None:
        pass

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        time.sleep(max(self._ready_at - time.monotonic(), 0))
        return self._values

    def tolist(self) -> list[int]:
        return self.__array__().tolist()


class Device:
    def __init__(self) -> None:
        rng, self._free_at = np.random.default_rng(0), 0.0
        self._ids = rng.choice(IDS, (8192, 20)).astype(np.int32)
        self._logprobs = -rng.random((8192, 20), np.float32).cumsum(axis=1)
        self._next = 0

    def run(self, command: Command, *arrays: np.ndarray) -> Any:
        if command == Command.FORWARD:
            self._free_at = max(self._free_at, time.monotonic()) + STEP_SECONDS
        if command not in (Command.SAMPLE, Command.SCORE):
            return None
        self._next = (self._next + 257) % 4096
        rows = slice(self._next, self._next + len(arrays[0]))
        ids, logprobs = self._ids[rows], self._logprobs[rows]
        scores = TokenLogprobs(logprobs[:, 0], ids, logprobs)
        tokens = Tokens(ids[:, 0], self._free_at)
        return Sampled(tokens, *scores) if command == Command.SAMPLE else scores


if __name__ == "__main__":
    ModelRunner.warm_up = lambda _: setattr(Executor, "run", Device().run)
    if sys.argv[1] == "replica":
        from tokenloom.server.replicas.worker import main

        del sys.argv[1]
    else:
        from tokenloom.server.cli import main

        with suppress(ImportError):  # an older tree has no replicas
            from tokenloom.server.replicas import process

            process.COMMAND = [sys.executable, "-P", __file__, "replica"]
    main()
