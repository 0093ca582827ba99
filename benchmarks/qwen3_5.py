"""Times Qwen3.5 on a CPU beside transformers, with real layer shapes and random weights.

Run: python -m benchmarks.qwen3_5 compare 0.8B, or python -m benchmarks.qwen3_5 scaling 0.8B

`compare` has both read one bfloat16 checkpoint, cut in depth but with its whole vocabulary.
tokenloom has its default settings, and transformers runs in float32 and in bfloat16. `scaling`
times a model of only linear layers on a prompt, and on one ten times as long.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams

# What the published configs change from the defaults of transformers.
MODELS = {
    "0.8B": {"hidden_size": 1024, "intermediate_size": 3584, "linear_num_value_heads": 16}
    | {"num_attention_heads": 8, "num_key_value_heads": 2},
    "4B": {"hidden_size": 2560, "intermediate_size": 9216},
}
DECODE_CONTEXT = 16  # only one layer in four would do more work for a longer one

Generate = Callable[[list[list[int]], int], object]  # from prompts, and the tokens to add to each


def save_model(folder: Path, **sizes: Any) -> None:
    if (folder / "tokenizer.json").exists():
        return
    config = Qwen3_5TextConfig(**sizes, tie_word_embeddings=True, eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = {"type": "WordLevel", "vocab": {str(n): n for n in range(1000)}, "unk_token": "0"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": words, "added_tokens": []}))


def ours(llm: LLM, prompts: list[list[int]], tokens: int) -> None:
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))


@torch.inference_mode()
def theirs(model: Any, prompts: list[list[int]], tokens: int) -> None:
    ids = torch.tensor(prompts)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def seconds(generate: Generate, rows: int, length: int, tokens: int) -> float:
    """The prompts are new each time, so that the prefix cache is of no help."""
    prompts = [random.choices(range(1, 1000), k=length) for _ in range(rows)]
    started = time.perf_counter()
    generate(prompts, tokens)
    return time.perf_counter() - started


def prefill_rate(length: int, generate: Generate) -> float:
    return length / seconds(generate, 1, length, 1)


def decode_rate(rows: int, steps: int, generate: Generate) -> float:
    first, whole = (seconds(generate, rows, DECODE_CONTEXT, n) for n in (1, 1 + steps))
    return rows * steps / (whole - first)


def compare(folder: Path, given: argparse.Namespace) -> None:
    save_model(folder, **MODELS[given.model], num_hidden_layers=given.layers)
    loads = {f"prefill {n}": partial(prefill_rate, n) for n in given.prompt}
    loads |= {f"decode {n} rows": partial(decode_rate, n, given.steps) for n in given.rows}
    with LLM(folder, max_model_len=8192, max_num_seqs=16, kv_cache_tokens=16_384) as llm:
        engines: dict[str, Generate] = {"tokenloom": partial(ours, llm)}
        for dtype in given.dtypes:
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            engines[f"transformers {dtype}"] = partial(theirs, model)
        for generate in engines.values():
            seconds(generate, 1, DECODE_CONTEXT, 2)  # warms up
        for load, rate in loads.items():
            # The engines take turns, so that a change in the machine's speed meets them all.
            rounds = [[rate(each) for each in engines.values()] for _ in range(given.rounds)]
            rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
            record = {name: round(each, 1) for name, each in zip(engines, rates, strict=True)}
            ratio = round(rates[0] / max(rates[1:]), 2)
            print(json.dumps({"load": load, "tokens_per_s": record, "ratio": ratio}), flush=True)


def scaling(folder: Path, given: argparse.Namespace) -> None:
    """The vocabulary is small, since the LM head costs the same for any prompt."""
    layers = {"num_hidden_layers": given.layers, "layer_types": ["linear_attention"] * given.layers}
    save_model(folder, **MODELS[given.model], **layers, vocab_size=1000)
    lengths = given.prompt[0], 10 * given.prompt[0]
    with LLM(folder, max_model_len=lengths[1] + 1, max_num_seqs=16, kv_cache_tokens=16_384) as llm:
        rounds = [
            [seconds(partial(ours, llm), 1, length, 1) for length in lengths]
            for _ in range(given.rounds)
        ]
    short, long = (round(statistics.median(each), 3) for each in zip(*rounds, strict=True))
    print(
        json.dumps({"prompts": lengths, "seconds": [short, long], "ratio": round(long / short, 1)})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["compare", "scaling"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--prompt", type=int, nargs="*", default=[512], help="lengths to prefill")
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 8], help="batches to decode")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--keep", type=Path, help="a folder that keeps checkpoints between runs")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(given.keep or scratch) / f"{given.mode}-{given.model}-{given.layers}"
        (compare if given.mode == "compare" else scaling)(folder, given)


if __name__ == "__main__":
    main()
