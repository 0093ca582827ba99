"""Measures time and memory for a request of a usual size and of ten times that, on a tiny model.

Run from the repository's root, on Linux: python -m benchmarks.scaling
"""

import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests import tiny
from tests.server.process import Server, serving

_fresh = itertools.count()  # makes every schema unique, so that none hits the grammar cache


def schema(size: int) -> dict[str, Any]:
    fresh = next(_fresh)
    properties = {f"key_{fresh}_{i}": {"type": "integer"} for i in range(size)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def turns(size: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[i % 2], "content": "one two"} for i in range(size)]


def tools(size: int) -> dict[str, Any]:
    listed = [
        {"type": "function", "function": {"name": f"f{i}", "parameters": schema(2)}}
        for i in range(size)
    ]
    return {"messages": turns(1), "tools": listed, "tool_choice": "required", "max_tokens": 8}


TEXT, RUN = "/v1/completions", {"prompt": "a", "max_tokens": 64, "ignore_eos": True}
CASES: dict[str, tuple[int, str, Callable[[int], dict[str, Any]]]] = {
    "characters to tokenise": (100_000, "/tokenize", lambda n: {"prompt": "the fox " * (n // 8)}),
    "messages": (999, "/tokenize", lambda n: {"messages": turns(n)}),
    "prompts in a list": (400, TEXT, lambda n: {"prompt": ["a"] * n, "max_tokens": 1}),
    "n": (12, TEXT, lambda n: RUN | {"n": n}),
    "output tokens": (200, TEXT, lambda n: RUN | {"max_tokens": n, "stream": True, "logprobs": 5}),
    "stop strings": (6, TEXT, lambda n: RUN | {"stop": [f"stop {i}" for i in range(n)]}),
    "bad words": (10, TEXT, lambda n: RUN | {"bad_words": [f"w{i}" for i in range(n)]}),
    "bias entries": (34, TEXT, lambda n: RUN | {"logit_bias": dict.fromkeys(range(n), 1)}),
    "tools": (10, "/v1/chat/completions", tools),
    "schema properties": (30, TEXT, lambda n: RUN | {"guided_json": schema(n)}),
}


def measure(server: Server, path: str, body: dict[str, Any]) -> tuple[float, float]:
    """Send one request. Return its milliseconds, and the server's peak growth in megabytes."""
    process = Path(f"/proc/{server.process.pid}")

    def peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]) / 1000

    (process / "clear_refs").write_text("5")  # resets the peak
    before, started = peak(), time.perf_counter()
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return 1000 * (time.perf_counter() - started), peak() - before


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        model = tiny.byte_level(Path(name))
        tiny.edit_json(model / "config.json", max_position_embeddings=32_768)
        with serving(model, model, "--max-num-batched-tokens=32", "--max-num-seqs=16") as server:
            print("| what grows | sizes | ms | ratio | added MB |\n|---|---|---|---|---|")
            for what, (size, path, body) in CASES.items():
                runs = [
                    [measure(server, path, body(n)) for _ in range(3)] for n in (size, 10 * size)
                ]
                usual, large = (statistics.median(ms for ms, _ in each) for each in runs)
                memory = ", ".join(f"{max(mb for _, mb in each):.0f}" for each in runs)
                sizes, times = f"{size:,}, {10 * size:,}", f"{usual:.0f}, {large:.0f}"
                print(
                    f"| {what} | {sizes} | {times} | {large / usual:.1f} | {memory} |", flush=True
                )


if __name__ == "__main__":
    main()
