"""Measures speculation on text prompts, over the same server with none. The replies must be equal.

Run from the repository's root: python -m benchmarks.speculation [edit extract chat unguessable]
With `--peer PYTHON GGUF`, llama.cpp's plain decoding is a third side of `edit`.
"""

import argparse
import json
import statistics
import sys
import time
import tomllib
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from benchmarks.rounds import server
from benchmarks.side_by_side import run
from tokenloom.server.cli.client import RemoteClient, stream_chunk

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = "--max-num-seqs=16", "--max-model-len=1024", "--kv-cache-tokens=8192"
METHODS = {
    "ngram": {"method": "ngram"},
    "draft_model": {
        "method": "draft_model",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "quantization": "int8",
    },
}
COUNTERS = "drafts", "draft_tokens", "accepted_tokens"
Body = dict[str, Any]


class Workload(NamedTuple):
    name: str
    method: str
    clients: int = 1
    prompts: int | None = None  # only the first so many


WORKLOADS = (
    Workload("edit", "ngram"),
    Workload("extract", "ngram"),
    Workload("chat", "draft_model"),
    *(Workload("unguessable", method, prompts=8) for method in METHODS),
    *(Workload("unguessable", method, clients=16) for method in METHODS),
)


class Reply(NamedTuple):
    text: str | None  # a peer's is not compared, since its arithmetic differs
    tokens: int
    first_token_seconds: float
    seconds: float


def body_of(text: str, schema: Any = None, **options: Any) -> Body:
    if schema is not None:
        named = {"name": "fields", "schema": schema}
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    return {"messages": [{"role": "user", "content": text}], **options}


def bodies_of(name: str) -> list[Body]:
    table = tomllib.loads((HERE / "speculation_prompts.toml").read_text())[name]
    return [
        body_of(each["text"], json.loads(each.get("schema", "null")), seed=seed, **table["options"])
        for seed, each in enumerate(table["prompts"])
    ]


def ask(remote: RemoteClient, body: Body) -> Reply:
    """Each request has a salt of its own, so none of its prompt is cached."""
    body = body | {"model": "m", "cache_salt": uuid.uuid4().hex, "stream": True}
    body["stream_options"] = {"include_usage": True}
    parts: list[tuple[float, str]] = []
    usage, started = {}, time.perf_counter()

    def note(line: bytes) -> None:
        chunk = stream_chunk(line)
        usage.update(chunk.get("usage") or {})
        if chunk.get("choices") and (text := chunk["choices"][0]["delta"].get("content")):
            parts.append((time.perf_counter() - started, text))

    remote.call("/v1/chat/completions", json.dumps(body).encode(), note)
    seconds, text = time.perf_counter() - started, "".join(text for _, text in parts)
    return Reply(text, usage["completion_tokens"], parts[0][0] if parts else seconds, seconds)


def peer_side(python: str, weights: str) -> Callable[[Body], Reply]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def ask_peer(body: Body) -> Reply:
        prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
        script, ids = HERE / "speculation_peer.py", json.dumps(prompt["input_ids"])
        return Reply(None, **json.loads(run(python, script, weights, ids, body["max_tokens"])))

    return ask_peer


def counters(remote: RemoteClient) -> dict[str, float]:
    lines: list[bytes] = []
    remote.call("/metrics", None, lines.append)
    families = text_string_to_metric_families(b"".join(lines).decode())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return {name: values[f"vllm:spec_decode_num_{name}_total"] for name in COUNTERS}


def rates(waves: list[list[Reply]]) -> tuple[float, float]:
    """Tokens a second from end to end, and for one client after its first token."""
    replies = [reply for wave in waves for reply in wave]
    tokens = sum(reply.tokens for reply in replies)
    seconds = sum(max(reply.seconds for reply in wave) for wave in waves)
    decoding = sum(reply.seconds - reply.first_token_seconds for reply in replies)
    return tokens / seconds, (tokens - len(replies)) / decoding


def one_round(
    sides: dict[str, Callable[[Body], Reply]], bodies: list[Body], clients: int, turn: int
) -> dict[str, tuple[float, float]]:
    """The sides take turns at each wave of `clients` requests, in an order that alternates."""
    waves: dict[str, list[list[Reply]]] = {name: [] for name in sides}
    with ThreadPoolExecutor(clients) as pool:
        for index, start in enumerate(range(0, len(bodies), clients), turn):
            for name in reversed(sides) if index % 2 else sides:
                waves[name].append(list(pool.map(sides[name], bodies[start : start + clients])))
            for plain, other in zip(waves["plain"][-1], waves["speculative"][-1], strict=True):
                if (plain.text, plain.tokens) != (other.text, other.tokens):
                    sys.exit(f"speculation changed a reply:\n{plain}\n{other}")
    return {name: rates(each) for name, each in waves.items()}


def measure(
    workload: Workload, plain: RemoteClient, speculative: RemoteClient, given: argparse.Namespace
) -> None:
    sides = {"plain": partial(ask, plain), "speculative": partial(ask, speculative)}
    # The first schema starts the grammar workers, which is no part of the measurement.
    schema = {"type": "boolean"} if workload.name == "extract" else None
    for side in sides.values():
        side(body_of("Is the sky blue?", schema, max_tokens=8))
    if given.peer and workload.name == "edit":
        sides["llama.cpp"] = peer_side(*given.peer)
    bodies = bodies_of(workload.name)[: workload.prompts][: given.prompts]
    before = counters(speculative)
    rounds = [one_round(sides, bodies, workload.clients, turn) for turn in range(given.rounds)]
    counted = {name: round(value - before[name]) for name, value in counters(speculative).items()}
    offered = counted["draft_tokens"]
    counted["acceptance"] = round(counted["accepted_tokens"] / offered, 2) if offered else None
    for base in [name for name in sides if name != "speculative"]:
        whole, later = ([r["speculative"][i] / r[base][i] for r in rounds] for i in range(2))
        record = {"workload": workload.name, "method": workload.method, "clients": workload.clients}
        record["tokens_per_s"] = {
            name: round(statistics.median(r[name][0] for r in rounds), 1)
            for name in (base, "speculative")
        }
        record["ratios"] = [round(ratio, 2) for ratio in whole]
        record["ratio"] = round(statistics.median(whole), 2)
        record["ratio_after_first_token"] = round(statistics.median(later), 2)
        print(json.dumps(record | counted), flush=True)


def main() -> None:
    names = list(dict.fromkeys(workload.name for workload in WORKLOADS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=names)
    parser.add_argument("--method", choices=METHODS, help="only the workloads that use it")
    parser.add_argument("--clients", type=int, choices=(1, 16), help="only those with so many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, help="only the first so many, for a quick check")
    parser.add_argument("--config", type=json.loads, default={}, help="more --speculative-config")
    parser.add_argument("--peer", nargs=2, metavar=("PYTHON", "GGUF"))
    given = parser.parse_args()
    chosen = [
        workload
        for workload in WORKLOADS
        if workload.name in given.workloads
        and given.method in (None, workload.method)
        and given.clients in (None, workload.clients)
    ]
    if not chosen or set(given.workloads) - set(names):
        parser.error(f"no such workload; there are {', '.join(names)}")
    with server(*FLAGS, model=MODEL) as plain:
        for method in dict.fromkeys(workload.method for workload in chosen):
            config = json.dumps(METHODS[method] | given.config)
            with server(*FLAGS, f"--speculative-config={config}", model=MODEL) as speculative:
                for workload in chosen:
                    if workload.method == method:
                        measure(workload, plain, speculative, given)


if __name__ == "__main__":
    main()
