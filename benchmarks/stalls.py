"""How long the largest bodies and replies that the limits allow hold up other clients.

While each is sent, another client keeps asking for one token. Its longest wait is printed.
The device is a stand-in. Run from the repository's root: python -m benchmarks.stalls [FLAGS]
"""

import argparse
import http.client
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.host_rate import STAND_IN, write_model
from tests.server.process import serving

LIMIT_SECONDS = 0.25
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TURN = {"role": "user", "content": "Hello there."}
PART = {"type": "text", "text": "a"}
LONG = {"max_tokens": 4000, "ignore_eos": True}
SCORED = {"prompt": [[1000] * 4000] * 32, "max_tokens": 1, "echo": True, "logprobs": 20}
TOOL = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(60)}}
TOOLS = [{"name": f"f{i}", "parameters": TOOL} for i in range(1024)]
PROBES = [
    {"prompt": "a", "max_tokens": 1} | own
    for own in ({}, {"stream": True}, {"prompt": [1000] * 2000}, {"user": "a" * 140_000})
]

CASES: dict[str, Callable[[], tuple[str, dict[str, Any]]]] = {
    "4 million ids": lambda: (TEXT, {"prompt": [1000] * 3_990_000}),
    "4 million floats": lambda: (TEXT, {"prompt": [1e3] * 3_990_000}),
    "a wrong last id": lambda: (TEXT, {"prompt": [1000] * 3_990_000 + ["a"]}),
    "4 million nulls": lambda: (TEXT, {"prompt": "a", "other": [None] * 3_990_000}),
    "4,096 prompts": lambda: (TEXT, {"prompt": [[1000] * 970] * 4096, "max_tokens": 1}),
    "16,384 choices": lambda: (TEXT, {"prompt": ["a"] * 128, "n": 128, "max_tokens": 8}),
    "900,000 prompts": lambda: (TEXT, {"prompt": ["a"] * 900_000}),
    "900,000 strings": lambda: (TEXT, {"prompt": "a", "other": ["ab"] * 900_000}),
    "2 million keys": lambda: (TEXT, {"logit_bias": dict.fromkeys(range(2_000_000), 1)}),
    "many unknown keys": lambda: (TEXT, {"prompt": "a"} | dict.fromkeys(range(99_000), True)),
    "31 MB of text": lambda: (TEXT, {"prompt": "a b " * 7_750_000}),
    "31 MB of escapes": lambda: (TEXT, {"prompt": '"\\' * 7_750_000}),
    "a million to count": lambda: ("/tokenize", {"prompt": "a b " * 500_000}),
    "a million to spell": lambda: ("/detokenize", {"tokens": [1000] * 1_000_000}),
    "10,000 messages": lambda: (CHAT, {"messages": [TURN] * 10_000}),
    "190,000 parts": lambda: (CHAT, {"messages": [TURN | {"content": [PART] * 190_000}]}),
    "190,000 blocks": lambda: (
        "/v1/messages",
        {"max_tokens": 1, "messages": [TURN | {"content": [PART] * 190_000}]},
    ),
    "190,000 items": lambda: (RESPONSES, {"input": [TURN] * 190_000}),
    "1,024 tools": lambda: (
        RESPONSES,
        {"input": "a", "tools": [tool | {"type": "function"} for tool in TOOLS]},
    ),
    "a whole reply of 6 million logprobs": lambda: (
        CHAT,
        {"messages": [TURN], "n": 128, "logprobs": True, "top_logprobs": 11} | LONG,
    ),
    "a whole reply of 2 million tokens": lambda: ("/generate", {"prompt": ["a"] * 512} | LONG),
    "scored prompts": lambda: (TEXT, SCORED),
    "scored prompts, streamed": lambda: (TEXT, SCORED | {"stream": True}),
    "a stream of 128 choices": lambda: (
        CHAT,
        {"messages": [TURN], "n": 128, "logprobs": True, "top_logprobs": 20, "stream": True}
        | {"max_tokens": 500, "ignore_eos": True},
    ),
}


def send(address: str, case: str) -> dict[str, Any]:
    """It runs in another process, so that its own work delays no probe."""
    path, body = CASES[case]()
    content = json.dumps(body, separators=(",", ":")).encode()
    with closing(http.client.HTTPConnection(address, timeout=300)) as link:
        started = time.monotonic()
        link.request("POST", path, content, {"content-type": "application/json"})
        reply, size, end = link.getresponse(), 0, b""
        while part := reply.read(2**20):
            size, end = size + len(part), (end + part)[-300:]
    status = "cut off" if reply.status == 200 and b'"error":{' in end else reply.status
    sizes = {"body_mb": round(len(content) / 1e6, 1), "reply_mb": round(size / 1e6, 1)}
    return {"status": status, **sizes, "seconds": round(time.monotonic() - started, 1)}


def longest_wait(address: str, until: Callable[[], bool]) -> float:
    longest, probes = 0.0, cycle(map(json.dumps, PROBES))
    with closing(http.client.HTTPConnection(address, timeout=300)) as link:
        while not until():
            started = time.monotonic()
            link.request("POST", TEXT, next(probes), {"content-type": "application/json"})
            reply = link.getresponse()
            assert reply.read() and reply.status == 200
            longest = max(longest, time.monotonic() - started)
            time.sleep(0.01)
    return longest


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    own, given = parser.parse_known_args()
    os.environ["STEP_MS"], worst = "1", 0.0
    flags = "--load-format=dummy", "--max-num-seqs=256", "--max-num-batched-tokens=8192"
    flags += "--kv-cache-tokens=1100000", *given
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1) as client,
        serving(write_model(Path(name)), Path(name), *flags, command=STAND_IN) as server,
    ):
        address = server.url.removeprefix("http://")
        for case in own.cases:
            sent = client.submit(send, address, case)
            worst = max(worst, wait := longest_wait(address, sent.done))
            print(json.dumps({"case": case, "wait": round(wait, 2)} | sent.result()), flush=True)
    sys.exit(worst > LIMIT_SECONDS)
