"""Helpers for A/B benchmarks. The sides alternate, because a shared machine's speed drifts."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tests.server.process import serving
from tokenloom.server.cli.client import RemoteClient
from tokenloom.server.cli.loadgen import Load, run_load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def server(*flags: str, model: str = MODEL) -> Iterator[RemoteClient]:
    with tempfile.TemporaryDirectory() as folder, serving(model, Path(folder), *flags) as running:
        yield RemoteClient(running.url, None)


def throughput(remote: RemoteClient, load: Load) -> float:
    return run_load(remote, remote.first_model(), load)["output_tokens_per_s"]


def take_turns(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Return each side's result in each round. Every other round runs in the opposite order."""
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in reversed(list(sides)) if turn % 2 else sides:
            figures[name].append(round(sides[name](), 3))
    return figures


def alternate(title: str, sides: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Print a JSON line for each side but the first, with its ratio to the first in each round."""
    figures = take_turns(sides, rounds)
    base, *others = sides
    for name in others:
        ratios = [round(a / b, 2) for a, b in zip(figures[name], figures[base], strict=True)]
        medians = {side: statistics.median(figures[side]) for side in (base, name)}
        record = {"title": title, "medians": medians, "ratios": ratios}
        print(json.dumps(record | {"ratio": statistics.median(ratios)}), flush=True)


def run_parts(description: str | None, *parts: Callable[[int], None]) -> None:
    """A script's command line: the parts to run, by their names, and the number of rounds."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=list(named))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for name in given.parts:
        named[name](given.rounds)
