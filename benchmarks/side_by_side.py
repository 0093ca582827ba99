"""Output tokens a second over HTTP, beside llama.cpp doing the same work on the same weights.

Run from the repository's root: python -m benchmarks.side_by_side F32.gguf Q8_0.gguf
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.rounds import alternate, server, throughput
from tokenloom.server.load import SAMPLING, Load

FLOAT32 = {
    "16 clients": Load(),
    "16 clients, every option": Load(sampling="everything"),
    "1 client": Load(clients=1),
    "2 clients, 1,024 in and 64 out": Load(clients=2, prompt=1024, output=64),
}
INT8 = {"16 clients, int8 and Q8_0": Load()}


def peer_throughput(python: str, weights: str, load: Load) -> float:
    sizes = [f"--{name}={getattr(load, name)}" for name in ("clients", "prompt", "output")]
    script = Path(__file__).with_name("llama_cpp_rate.py")
    command = [python, script, weights, json.dumps(SAMPLING[load.sampling]), *sizes]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return json.loads(run.stdout)["output_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("f32", help="from hf_to_gguf.py, as is the next")
    parser.add_argument("q8_0")
    parser.add_argument("--peer-python", default=sys.executable, help="has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for flag, weights, loads in (
        ("--dtype=float32", given.f32, FLOAT32),
        ("--quantization=int8", given.q8_0, INT8),
    ):
        with server(flag) as remote:
            for title, load in loads.items():
                sides = {
                    "llama.cpp": partial(peer_throughput, given.peer_python, weights, load),
                    "tokenloom": partial(throughput, remote, load),
                }
                alternate(title, sides, given.rounds)


if __name__ == "__main__":
    main()
