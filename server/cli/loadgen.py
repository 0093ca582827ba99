"""`tokenloom bench serve`: a closed-loop load on any OpenAI-style server."""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ...engine.errors import StartupError
from .client import RemoteClient, stream_chunk

_FILTERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
SAMPLING: dict[str, dict[str, Any]] = {  # as fields of `SamplingParams`
    "greedy": {"temperature": 0},
    "plain": _FILTERS,
    "everything": {
        **_FILTERS,
        "top_k": 0,  # so that top-p and min-p see the whole vocabulary
        "presence_penalty": 0.3,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.1,
        "logit_bias": dict.fromkeys(range(500, 532), -2),
        "top_logprobs": 5,
        "seed": 7,
    },
}
# With no min-p and a flatter distribution, top-p must search the whole vocabulary.
SAMPLING["wide"] = {**SAMPLING["everything"], "min_p": 0, "temperature": 1.2}
_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


@dataclass(frozen=True, kw_only=True)
class Load:
    clients: int = 16
    requests: int | None = None
    prompt: int = 128
    output: int = 128
    sampling: str = "plain"
    vocab: int = 20_000
    schema_every: int | None = None


def run_load(remote: RemoteClient, model: str, load: Load) -> dict[str, Any]:
    """Prompts are distinct random ids, so a prefix cache is of no help."""
    options = dict(SAMPLING[load.sampling])
    if "top_logprobs" in options:
        options["logprobs"] = options.pop("top_logprobs")
    options |= {"model": model, "max_tokens": load.output, "ignore_eos": True, "stream": True}
    options["stream_options"] = {"include_usage": True}

    # The schema has too many items to end early, so these replies are as long as the others.
    schema = {"type": "array", "items": _PERSON, "minItems": load.output // 4 + 1}
    guided = {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}
    ids = range(load.vocab // 20, load.vocab)  # special tokens tend to come first

    def one_request(index: int) -> list[float]:
        """Returns the time at which it was sent, and then the time of each chunk."""
        body = options | {"prompt": random.choices(ids, k=load.prompt)}
        if load.schema_every and index % load.schema_every == 0:
            body["response_format"] = guided
        times, usage = [time.perf_counter()], {}

        def note(line: bytes) -> None:
            if chunk := stream_chunk(line):
                usage.update(chunk.get("usage") or {})
                if chunk.get("choices"):
                    times.append(time.perf_counter())

        remote.call("/v1/completions", json.dumps(body).encode(), note)
        if (tokens := usage.get("completion_tokens")) != load.output:
            raise StartupError(f"asked for {load.output} tokens with ignore_eos, and got {tokens}")
        return times

    count, started = load.requests or max(3, 2 * load.clients), time.perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        replies = list(pool.map(one_request, range(count)))
    seconds = time.perf_counter() - started
    return {
        "requests": count,
        "output_tokens_per_s": round(count * load.output / seconds, 1),
        "first_token_ms": _spread([times[1] - times[0] for times in replies]),
        "between_tokens_ms": _spread([b - a for times in replies for a, b in pairwise(times[1:])]),
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    p99 = sorted(seconds)[-(-99 * len(seconds) // 100) - 1]
    return {"median": round(1000 * statistics.median(seconds), 1), "p99": round(1000 * p99, 1)}
