"""Soak-tests two replicas of a tiny model, with speculation and adapters.

Clients mix routes, grammars, hang-ups and bad input. Meanwhile an operator updates the weights,
loads adapters and kills replicas. Replica 0 is killed only at the end, so that its memory shows.
Run from the repository's root, on Linux: python -m benchmarks.soak.
It exits with 1 if a check fails.
"""

import argparse
import http.client
import json
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tests import tiny
from tests.adapters import save_adapter
from tests.engine.helpers import wait_until
from tests.engine.live.conftest import trained
from tests.reference import Reference
from tests.server.process import Server, serving

FLAGS = (
    "--max-num-seqs=32",
    "--max-num-batched-tokens=64",
    "--kv-cache-tokens=320",
    "--block-size=4",
    "--dtype=float32",
    "--data-parallel-size=2",
    '--speculative-config={"method": "ngram", "adaptive": false}',
    "--enable-admin-routes",
    "--max-loras=2",
)
WORDS = " ".join(tiny.CORPUS).split()
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
OPTIONS = [
    {},
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {"300": 4}},
    {"bad_words": ["the dog"], "min_tokens": 2},
    {"cache_salt": "tenant"},
]
MISTAKES = [{"top_p": 7}, {"seed": "x"}, {"allowed_token_ids": [2**40]}, {"model": "other"}]
MODELS = "m", "m", "a", "b", "c"
UPDATE_SECONDS, KILL_SECONDS = 5, 60
PROBES = [
    {"prompt": " ".join(WORDS[i : i + 9]), "seed": i, "max_tokens": 24, "return_token_ids": True}
    | OPTIONS[i % len(OPTIONS)]
    | {"model": MODELS[i % 5]}
    | ({"guided_regex": "[a-f]{4}-[0-9]{6}"} if i % 4 == 0 else {})
    for i in range(12)
]
Body = dict[str, Any]
Alone = dict[str, list[list[int]]]  # each probe's tokens, by the version of the weights


def random_request(rng: random.Random) -> tuple[str, Body]:
    text = " ".join(WORDS[: rng.choice([0, 8])] + rng.choices(WORDS, k=rng.randint(1, 10)))
    turns, limit = [{"role": "user", "content": text}], rng.randint(2, 32)
    kind = {"type": "json_schema", "name": "reply", "schema": SCHEMA}
    regex = f"[a-z]{{{rng.randint(1, 20)}}}"
    path, body, grammar = rng.choice(
        [
            ("/v1/completions", {"prompt": text, "logprobs": 2, "n": 2}, {"guided_regex": regex}),
            ("/v1/chat/completions", {"messages": turns}, {"guided_json": SCHEMA}),
            ("/v1/responses", {"input": turns}, {"text": {"format": kind}}),
            ("/v1/messages", {"messages": turns}, {"output_config": {"format": kind}}),
            ("/generate", {"prompt": text}, {"guided_choice": ["yes", "no"]}),
        ]
    )
    body |= {"max_output_tokens" if "input" in body else "max_tokens": limit}
    body |= {"model": rng.choice(MODELS), "priority": rng.choice([0, 0, 0, -1, 1])}
    body |= rng.choice(OPTIONS) | {"stream": rng.random() < 0.5}
    return path, body | grammar if rng.random() < 0.3 else body


def post(url: str, path: str, body: Body, patience: float | None = None) -> tuple[int, bytes]:
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)) as link:
        link.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        if patience is not None:
            time.sleep(patience)
            return 0, b""
        reply = link.getresponse()
        return reply.status, reply.read()


def tokens_of(reply: bytes) -> list[int]:
    return json.loads(reply)["choices"][0]["token_ids"]


class Operator:
    def __init__(self, server: Server, folder: Path) -> None:
        self._server, self._folder, self._rng = server, folder, random.Random(0)
        self.done, self.counts = threading.Event(), Counter[str]()
        self.kills: list[float] = []
        self._version = ""

    def ask(self, path: str, **body: Any) -> None:
        status, content = post(self._server.url, path, body)
        self.counts[path if status == 200 else f"STATUS {status} ON {path}: {content!r}"] += 1

    def update(self, version: str) -> None:
        """Requests are kept through an update only if it changes nothing, so probes can compare."""
        mode, self._version = "keep" if version == self._version else "wait", version
        folder = str(self._folder / version)
        self.ask("/update_weights_from_disk", model_path=folder, weight_version=version, mode=mode)

    def kill(self, index: int) -> None:
        self.kills.append(time.monotonic())
        os.kill(self._server.replica_pid(index), signal.SIGKILL)
        time.sleep(1)

    @property
    def all_are_ready(self) -> bool:
        return all(self._server.metric("tokenloom:replica_ready", replica=i) for i in "01")

    def run(self) -> None:
        next_kill = time.monotonic() + KILL_SECONDS / 2
        while not self.done.wait(UPDATE_SECONDS):
            self.update(self._rng.choice(["old", "new"]))
            name = self._rng.choice("abcd")
            adapter = {"lora_name": name, "lora_path": str(self._folder / name)}
            self.ask("/v1/load_lora_adapter", **adapter, load_inplace=True)
            if name == "d":
                self.ask("/v1/unload_lora_adapter", lora_name=name)
            if time.monotonic() > next_kill and self.all_are_ready:
                self.kill(1)
                next_kill = time.monotonic() + KILL_SECONDS


def one_request(url: str, index: int, alone: Alone, kills: list[float]) -> str:
    """Sends request number `index` and returns its outcome. One in capitals is a failure."""
    rng, started, probe = random.Random(index), time.monotonic(), index % len(PROBES)
    (path, body), kind = random_request(rng), rng.random()
    try:
        if kind < 0.2:
            post(url, path, body, patience=rng.uniform(0, 2))
            return "hung up"
        if kind < 0.3:
            status, _ = post(url, path, body | rng.choice(MISTAKES))
            return "refused" if status in (400, 404) else f"STATUS {status} FOR BAD INPUT"
        if kind < 0.35:
            path, body = "/v1/completions", PROBES[probe]
        elif kind < 0.37:
            path, body = "/tokenize", {"prompt": "the quick brown fox"}
        status, content = post(url, path, body)
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__.upper()
    if b"had this request died" in content and kills and started < kills[-1] + 1:
        return "its replica was killed"
    if status != 200 or re.search(rb'"error":\{|"type":"error"', content):
        return f"STATUS {status} OR AN ERROR ON {path}: {content[-150:]!r}"
    if kind < 0.35:
        expected = alone[json.loads(content)["weight_version"]][probe]
        return "probe equal" if tokens_of(content) == expected else "PROBE DIFFERS"
    return "answered"


def footprint(pid: int) -> tuple[int, int]:
    """Its resident megabytes, and its threads."""
    status = Path(f"/proc/{pid}/status").read_text()
    resident, threads = (re.search(rf"{name}:\s*(\d+)", status) for name in ("VmRSS", "Threads"))
    assert resident and threads
    return int(resident[1]) // 1000, int(threads[1])


def soak(server: Server, folder: Path, requests: int, clients: int) -> bool:
    operator, alone = Operator(server, folder), {}
    for version in "new", "old":
        operator.update(version)
        alone[version] = [tokens_of(post(server.url, "/v1/completions", p)[1]) for p in PROBES]
    pids = {"front end": server.process.pid, "replica 0": server.replica_pid(0)}
    outcomes, sizes, started = Counter[str](), {name: [] for name in pids}, time.monotonic()
    compiled = server.metric("tokenloom:compilations_total") / 2
    with ThreadPoolExecutor(clients) as pool, ThreadPoolExecutor(1) as thread:
        operating = thread.submit(operator.run)
        send = partial(one_request, server.url, alone=alone, kills=operator.kills)
        for outcome in pool.map(send, range(requests)):
            outcomes[outcome] += 1
            if outcomes.total() % (requests // 10) == 0:
                for name, pid in pids.items():
                    sizes[name].append(footprint(pid))
                print(json.dumps(outcomes), file=sys.stderr, flush=True)
        operator.done.set()
        operating.result()
    seconds = round(time.monotonic() - started)
    wait_until(lambda: operator.all_are_ready, 120)
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    lives = 2 + len(operator.kills)
    report = {
        "seconds": seconds,
        "outcomes": outcomes,
        "operations": operator.counts,
        "kills": len(operator.kills),
        "output tokens": server.metric("vllm:generation_tokens_total"),
        "accepted drafts": server.metric("vllm:spec_decode_num_accepted_tokens_total"),
        "preemptions": server.metric("vllm:num_preemptions_total"),
        "aborted": server.metric("vllm:request_success_total", finished_reason="abort"),
        "still held": sum(server.metric(f"vllm:{name}") for name in gauges),
        "compilations": server.metric("tokenloom:compilations_total") - lives * compiled,
        "tracebacks": server.log.read_text().count("Traceback"),
        "other deaths": server.log.read_text().count("has died") - len(operator.kills),
        "MB and threads after each tenth": {name: str(own) for name, own in sizes.items()},
    }
    operator.kill(0)
    last = [tokens_of(post(server.url, "/v1/completions", probe)[1]) for probe in PROBES]
    print(json.dumps(report, indent=2))
    return (
        all(outcome.islower() for outcome in (*outcomes, *operator.counts))
        and not any(report[n] for n in ("still held", "compilations", "tracebacks", "other deaths"))
        and all(report[name] for name in ("kills", "accepted drafts", "preemptions"))
        and all(max(own)[0] < 1.05 * own[0][0] for own in sizes.values())
        and alone["old"] != alone["new"]
        and last in alone.values()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--clients", type=int, default=200)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        base = Reference(model := tiny.byte_level((folder := Path(name)) / "old"))
        trained(base, folder / "new")
        for adapter in "abcd":
            save_adapter(base, folder / adapter, ord(adapter))
        adapters = "--lora-modules", *(f"{adapter}={folder / adapter}" for adapter in "abc")
        with serving(model, folder, *FLAGS, *adapters) as running:
            sys.exit(not soak(running, folder, flags.requests, flags.clients))
