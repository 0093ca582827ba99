"""Soak-tests a server on a tiny model with mixed routes, grammars, disconnects and bad input.

Run from the repository's root: python -m benchmarks.soak. It exits with 1 if a check fails.
"""

import argparse
import http.client
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from tests import tiny
from tests.server.process import Server, serving

FLAGS = (
    "--max-num-seqs=32",
    "--max-num-batched-tokens=64",
    "--kv-cache-tokens=512",
    "--block-size=4",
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
PROBES = [
    {"prompt": " ".join(WORDS[i : i + 9]), "seed": i, "max_tokens": 24, "return_token_ids": True}
    | OPTIONS[i % len(OPTIONS)]
    | ({"guided_regex": "[a-f]{4}-[0-9]{6}"} if i % 4 == 0 else {})
    for i in range(12)
]
Body = dict[str, Any]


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
    body |= {"max_output_tokens" if "input" in body else "max_tokens": limit, "model": "m"}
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


def tokens_of(url: str, probe: Body) -> list[int]:
    return json.loads(post(url, "/v1/completions", probe)[1])["choices"][0]["token_ids"]


def one_request(url: str, index: int, alone: list[list[int]]) -> str:
    """Send request number `index` and return its outcome. An outcome in capitals is a failure."""
    rng = random.Random(index)
    (path, body), kind = random_request(rng), rng.random()
    try:
        if kind < 0.2:
            post(url, path, body, patience=rng.uniform(0, 2))
            return "hung up"
        if kind < 0.3:
            status, _ = post(url, path, body | rng.choice(MISTAKES))
            return "refused" if status in (400, 404) else f"STATUS {status} FOR BAD INPUT"
        if kind < 0.35:
            same = tokens_of(url, PROBES[index % len(PROBES)]) == alone[index % len(PROBES)]
            return "probe equal" if same else "PROBE DIFFERS"
        if kind < 0.37:
            path, body = "/tokenize", {"prompt": "the quick brown fox"}
        status, content = post(url, path, body)
    except (OSError, http.client.HTTPException, KeyError) as error:
        return type(error).__name__.upper()
    if status != 200 or re.search(rb'"error":\{|"type":"error"', content):
        return f"STATUS {status} OR AN ERROR ON {path}: {content[-150:]!r}"
    return "answered"


def soak(server: Server, requests: int, clients: int) -> bool:
    alone = [tokens_of(server.url, probe) for probe in PROBES]
    compiled, started = server.metric("tokenloom:compilations_total"), time.monotonic()
    outcomes, megabytes = Counter[str](), []
    with ThreadPoolExecutor(clients) as pool:
        for outcome in pool.map(lambda i: one_request(server.url, i, alone), range(requests)):
            outcomes[outcome] += 1
            if outcomes.total() % (requests // 10) == 0:
                megabytes.append(round(server.metric("process_resident_memory_bytes") / 1e6))
    seconds = round(time.monotonic() - started)
    time.sleep(1)
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    report = {
        "seconds": seconds,
        "outcomes": outcomes,
        "output tokens": server.metric("vllm:generation_tokens_total"),
        "preemptions": server.metric("vllm:num_preemptions_total"),
        "aborted": server.metric("vllm:request_success_total", finished_reason="abort"),
        "still held": sum(server.metric(f"vllm:{name}") for name in gauges),
        "compilations": server.metric("tokenloom:compilations_total") - compiled,
        "tracebacks": server.log.read_text().count("Traceback"),
        "MB after each tenth": megabytes,
    }
    print(json.dumps(report, indent=2))
    return (
        all(outcome.islower() for outcome in outcomes)
        and not any(report[name] for name in ("still held", "compilations", "tracebacks"))
        and report["preemptions"] > 0
        and max(megabytes) < 1.05 * megabytes[0]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=200)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = tiny.byte_level(Path(name))
        with serving(model, model, *FLAGS) as running:
            sys.exit(not soak(running, flags.requests, flags.clients))
