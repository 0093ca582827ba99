"""Compares output tokens a second over HTTP with llama.cpp and OpenVINO GenAI on the same load.

Run from the repository's root: python -m benchmarks.side_by_side MODEL FOLDER
The peers' copies of the model are written to FOLDER, unless they are there already.
"""

import argparse
import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.rounds import server, take_turns, throughput
from tokenloom.server.cli.loadgen import SAMPLING, Load

HERE = Path(__file__).parent
LOADS = {
    "16 clients": Load(),
    "1 client": Load(clients=1),
    "2 clients, 1,024 in and 64 out": Load(clients=2, prompt=1024, output=64),
}
INT8_LOADS = {"int8, 16 clients": Load(), "int8, 1 client": Load(clients=1)}
# Each row is (tokenloom's flags, GGUF format, OpenVINO format, OpenVINO precision, loads).
FORMATS = (
    ((), "f16", "fp16", "f32", LOADS),
    (("--quantization=int8",), "q8_0", "int8", "default", INT8_LOADS),
)


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def peer_throughput(command: list[object], load: Load) -> float:
    sizes = [f"--{name}={getattr(load, name)}" for name in ("clients", "prompt", "output")]
    return json.loads(run(*command, *sizes))["output_tokens_per_s"]


def summary(figures: dict[str, list[float]]) -> dict[str, object]:
    """Each round's ratio is against the peer that has the higher median."""
    medians = {side: statistics.median(each) for side, each in figures.items()}
    fastest = max(medians.keys() - {"tokenloom"}, key=medians.__getitem__)
    ratios = [round(a / b, 2) for a, b in zip(figures["tokenloom"], figures[fastest], strict=True)]
    ratio = statistics.median(ratios)
    return {"medians": medians, "fastest_peer": fastest, "ratios": ratios, "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="has the peers installed")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    python, model = Path(given.peer_python), given.model
    (folder := given.folder / Path(model).name).mkdir(parents=True, exist_ok=True)
    for flags, gguf_format, export_format, precision, loads in FORMATS:
        if not (gguf := folder / f"{gguf_format}.gguf").exists():
            run(python, HERE / "hf_to_gguf.py", model, gguf_format, gguf)
        if not (export := folder / export_format).exists():
            options = "--task=text-generation-with-past", f"--weight-format={export_format}"
            run(python.parent / "optimum-cli", "export", "openvino", "-m", model, *options, export)
        llama_cpp = [python, HERE / "llama_cpp_rate.py", gguf, json.dumps(SAMPLING["plain"])]
        openvino = [python, HERE / "openvino_rate.py", export, f"--precision={precision}"]
        with server(*flags, model=model) as remote:
            for title, load in loads.items():
                sides = {
                    "llama.cpp": partial(peer_throughput, llama_cpp, load),
                    "tokenloom": partial(throughput, remote, load),
                    "OpenVINO GenAI": partial(peer_throughput, openvino, load),
                }
                record = summary(take_turns(sides, given.rounds))
                print(json.dumps({"model": model, "title": title} | record), flush=True)


if __name__ == "__main__":
    main()
