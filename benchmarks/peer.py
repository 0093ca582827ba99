"""Helpers for the llama.cpp and OpenVINO scripts, whose environment has no tokenloom."""

import argparse
import json
import time
from collections.abc import Callable

# A function that serves one request for every client, with replies of the given length.
Wave = Callable[[int], None]


def load_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--output", type=int, default=128)
    return parser


def print_rate(wave: Wave, clients: int, output: int) -> None:
    wave(4)  # warm up
    start = time.perf_counter()
    wave(output)
    wave(output)
    rate = 2 * clients * output / (time.perf_counter() - start)
    print(json.dumps({"output_tokens_per_s": round(rate, 1)}))
