#!/usr/bin/env python3
"""Time one greedy reply from llama.cpp, with no speculation; print one JSON line.

The peer pays for no HTTP or text here, so a ratio against it errs in its favour.
usage: speculation_peer.py MODEL.gguf PROMPT_IDS_JSON MAX_TOKENS
needs: what llama_cpp_rate.py does
"""

import json
import os
import sys
import time

import llama_cpp as lc
from llama_cpp_rate import feed, sampler_for


def main(weights: str, prompt: list[int], max_tokens: int) -> None:
    lc.llama_backend_init()
    model = lc.llama_model_load_from_file(weights.encode(), lc.llama_model_default_params())
    vocab = lc.llama_model_get_vocab(model)
    settings = lc.llama_context_default_params()
    settings.n_ctx = 1024
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    context, batch = lc.llama_init_from_model(model, settings), lc.llama_batch_init(1024, 0, 1)
    sampler = sampler_for({"temperature": 0}, lc.llama_vocab_n_tokens(vocab))

    def reply(tokens: list[int], most: int) -> list[float]:
        """The seconds from the start to each token."""
        lc.llama_memory_clear(lc.llama_get_memory(context), False)
        times, position, started = [], 0, time.perf_counter()
        while True:
            end = position + len(tokens)
            entries = [(0, i, token, i == end - 1) for i, token in enumerate(tokens, position)]
            feed(context, batch, entries)
            tokens, position = [lc.llama_sampler_sample(sampler, context, -1)], end
            times.append(time.perf_counter() - started)
            if len(times) == most or lc.llama_vocab_is_eog(vocab, tokens[0]):
                return times

    reply(prompt[:16], 4)  # warm up
    times = reply(prompt, max_tokens)
    print(json.dumps({"tokens": len(times), "first_token_seconds": times[0], "seconds": times[-1]}))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
