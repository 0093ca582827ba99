#!/usr/bin/env python3
"""Alternate one load between a running tokenloom server and llama.cpp; print the ratio.

A shared machine's speed drifts, so only figures from the same round are compared. Arguments not
named here (--clients, --prompt, --output, --sampling) go to both sides.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def tokens_per_second(python: str, script: str, *arguments: str) -> float:
    run = subprocess.run([python, HERE / script, *arguments], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return json.loads(run.stdout)["output_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("port", help="of the tokenloom server")
    parser.add_argument("gguf", help="the same weights, from hf_to_gguf.py")
    parser.add_argument("--peer-python", default=sys.executable, help="has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=5)
    settings, load = parser.parse_known_args()

    rounds = []
    for _ in range(settings.rounds):
        ours = tokens_per_second(sys.executable, "load.py", settings.port, *load)
        peer = tokens_per_second(settings.peer_python, "llama_cpp_rate.py", settings.gguf, *load)
        rounds.append({"tokenloom": ours, "llama.cpp": peer, "ratio": round(ours / peer, 2)})
        print(json.dumps(rounds[-1]), flush=True)
    print("median:", {name: statistics.median(r[name] for r in rounds) for name in rounds[0]})


if __name__ == "__main__":
    main()
