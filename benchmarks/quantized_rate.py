"""Tokens a second for one request, of quantized checkpoints against their bfloat16 original.

Run from the repository's root: python -m benchmarks.quantized_rate ORIGINAL QUANTIZED...
"""

import functools
import random
import sys
import time
from contextlib import ExitStack

from benchmarks.rounds import alternate
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams

DECODED, PREFILLED = 64, 256


def rate(llm: LLM, prompt_tokens: int, new_tokens: int) -> float:
    """The prompt is new each time, so the prefix cache does not help."""
    prompt = random.choices(range(100, 10_000), k=prompt_tokens)
    started = time.perf_counter()
    llm.generate([prompt], SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True))
    return max(prompt_tokens, new_tokens) / (time.perf_counter() - started)


if __name__ == "__main__":
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": PREFILLED, "max_model_len": 1024}
    with ExitStack() as stack:
        models = {name: stack.enter_context(LLM(name, **settings)) for name in sys.argv[1:]}
        for title, sizes in {"decode": (1, DECODED), "prefill": (PREFILLED, 1)}.items():
            sides = {name: functools.partial(rate, llm, *sizes) for name, llm in models.items()}
            alternate(title, sides, rounds=9 if title == "decode" else 3)
