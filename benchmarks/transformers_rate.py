"""Times transformers' `generate` on random weights, as the baseline for `tokenloom bench engine`.

It needs torch, and uses a GPU if torch sees one. Run: python -m benchmarks.transformers_rate CONFIG
"""

import argparse
import json
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokenloom.server.cli.config_file import read_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a shipped config, or a TOML file with an architecture")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=32)
    given = parser.parse_args()
    config = AutoConfig.for_model(**json.loads(read_config(given.config)["architecture"]))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(rows: int, tokens: int) -> float:
        ids = torch.randint(config.vocab_size, (rows, given.context), device=device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        started = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).cpu()
        return time.perf_counter() - started

    for rows in given.rows:
        seconds(rows, 1 + given.steps)  # warms up
        prefill = seconds(rows, 1)
        step = (seconds(rows, 1 + given.steps) - prefill) / given.steps
        record = {"baseline": f"transformers on {device}", "decode_rows": rows}
        rates = {"prefill_tokens_per_s": round(rows * given.context / prefill)}
        print(json.dumps(record | {"step_ms": round(1000 * step, 2)} | rates), flush=True)


if __name__ == "__main__":
    main()
