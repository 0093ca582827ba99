"""The tokens a second that the host can carry, with a stand-in device of a fixed step time.

Each replica has 256 streams of chat. The client only counts bytes, so it takes little of a core.
For each case it prints the rate, and the CPU time of a token in the front end and in the engines.
Run from the repository's root, on Linux: python -m benchmarks.host_rate [FLAGS OF serve]
"""

import argparse
import json
import os
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from transformers import AutoTokenizer

from tests import tiny
from tests.server.process import Server, serving

STREAMS, CONTEXT, SECONDS = 256, 4096, 4
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_IN = [sys.executable, "-P", str(Path(__file__).with_name("stand_in.py"))]
CHAT = {"messages": [{"role": "user", "content": "Tell a story."}]}
CASES = {
    "chat": ("/v1/chat/completions", CHAT),
    "chat, 5 logprobs": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 5}),
    "completions": ("/v1/completions", {"prompt": "Once"}),
    "completions, 5 logprobs": ("/v1/completions", {"prompt": "Once", "logprobs": 5}),
}


def write_model(folder: Path) -> Path:
    """A tiny model's config, with a real tokenizer. No step reads its weights."""
    config = json.loads((tiny.byte_level(folder / "tiny") / "config.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(model := folder / "model")
    config |= {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT}
    (model / "config.json").write_text(json.dumps(config))
    return model


def cpu_seconds(pid: int) -> dict[str, float]:
    """That of the main thread, of the server's other threads, and of its child processes."""

    def by_thread(pid: int) -> dict[str, float]:
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return {t.name: int((t / "schedstat").read_text().split()[0]) / 1e9 for t in tasks}

    own = by_thread(pid)
    children = " ".join(each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children"))
    return {
        "event loop": own.pop(str(pid)),
        "other threads": sum(own.values()),
        "child processes": sum(sum(by_thread(int(each)).values()) for each in children.split()),
    }


def drain(links: list[socket.socket], until: threading.Event) -> None:
    buffer = bytearray(2**22)
    while not until.wait(0.05):
        for link in links:
            with suppress(BlockingIOError):
                link.recv_into(buffer, 0, socket.MSG_DONTWAIT)


def measure(server: Server, streams: int, path: str, body: dict[str, object]) -> dict[str, object]:
    content = json.dumps(body | {"stream": True, "max_tokens": CONTEXT - 64, "ignore_eos": True})
    head = f"POST {path} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
    request = f"{head}content-length: {len(content)}\r\n\r\n{content}".encode()
    address, done = ("127.0.0.1", int(server.url.rpartition(":")[2])), threading.Event()
    with ExitStack() as stack:
        links = [stack.enter_context(socket.create_connection(address)) for _ in range(streams)]
        for link in links:
            link.sendall(request)
        (reader := threading.Thread(target=drain, args=[links, done])).start()
        marks = []
        for seconds in 2, SECONDS:
            time.sleep(seconds)
            tokens = server.metric("vllm:generation_tokens_total")
            marks.append((time.monotonic(), tokens, cpu_seconds(server.process.pid)))
        running = server.metric("vllm:num_requests_running")
        done.set()
        reader.join()
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.1)
    (start, before, cpu_before), (end, after, cpu_after) = marks
    costs = {
        name: round(1e6 * (cpu_after[name] - cpu_before[name]) / (after - before), 1)
        for name in cpu_after
    }
    rate = round((after - before) / (end - start))
    return {"streams": int(running), "tokens_per_s": rate, "cpu_us_per_token": costs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", default="20")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    own, flags = parser.parse_known_args()
    os.environ["STEP_MS"] = own.step_ms
    flags += ["--load-format=dummy", f"--max-num-seqs={STREAMS}", "--max-num-batched-tokens=1024"]
    flags += [f"--kv-cache-tokens={STREAMS * CONTEXT}", f"--data-parallel-size={own.replicas}"]
    with (
        tempfile.TemporaryDirectory() as name,
        serving(write_model(Path(name)), Path(name), *flags, command=STAND_IN) as server,
    ):
        for case in own.cases:
            record = measure(server, STREAMS * own.replicas, *CASES[case])
            print(json.dumps({"case": case} | record), flush=True)
