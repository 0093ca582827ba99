"""Measures perplexity and weight bytes in each dtype and format, from prompt logprobs."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from tokenloom.engine import LLM
from tokenloom.engine.llm import layout_of
from tokenloom.sampling import SamplingParams

FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "float32", "quantization": "int8"},
    "int8-bfloat16": {"dtype": "bfloat16", "quantization": "int8"},
    "fp8-cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="(default: Python's language reference)")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument(
        "--quantized",
        nargs="+",
        default=[],
        metavar="CHECKPOINT",
        help="quantized copies of the model, as write_quantized.py makes; they run in bfloat16",
    )
    flags = parser.parse_args()
    runs = {name: {"model": flags.model} | FORMATS[name] for name in flags.formats}
    runs |= {path: {"model": path} | FORMATS["bfloat16"] for path in flags.quantized}
    text = flags.text.read_text() if flags.text else " ".join(" ".join(topics.values()).split())
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    size, baseline = flags.window_tokens, None
    for name, settings in runs.items():
        with LLM(max_num_seqs=1, max_model_len=size + 1, **settings) as llm:
            ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            starts = range(0, len(ids) - size, len(ids) // flags.windows)
            windows = [ids[start : start + size] for start in starts][: flags.windows]
            results = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
            layout = layout_of(llm)
        logprobs = [entry.logprob for result in results for entry in result.prompt_logprobs[1:]]
        perplexity = math.exp(-sum(logprobs) / len(logprobs))
        baseline = baseline or perplexity
        print(
            f"{name:15} perplexity {perplexity:.3f} ({perplexity / baseline - 1:+.2%}) over "
            f"{len(logprobs):,} tokens; {layout.shapes.bytes_per_device / 1e6:.1f} MB a device, "
            f"and {layout.costs.token_bytes:,} bytes of cache a token",
            flush=True,
        )


if __name__ == "__main__":
    main()
