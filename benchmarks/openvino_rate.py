#!/usr/bin/env python3
"""Run the work of `tokenloom bench serve` through OpenVINO GenAI; print one JSON line.

The peer pays for no HTTP or text here, and has no min-p, so a ratio against it errs in its favour.
usage: openvino_rate.py FOLDER [--clients 16] [--prompt 128] [--output 128] [--precision f32]
needs: openvino-genai, which sends usage statistics unless it has no network
"""

import numpy as np
import openvino as ov
import openvino_genai as genai
from peer import Wave, load_parser, print_rate

PROPERTIES = {
    "default": {},
    "f32": {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f16",
    },
}
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


def start(folder: str, clients: int, prompt: int, precision: str) -> Wave:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_seqs = 1, clients
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", PROPERTIES[precision])

    def wave(length: int) -> None:
        options = genai.GenerationConfig(max_new_tokens=length, **SAMPLING)
        prompts = [ov.Tensor(np.random.randint(1000, 20000, (1, prompt))) for _ in range(clients)]
        results = pipeline.generate(prompts, [options] * clients)
        if any(len(result.m_generation_ids[0]) != length for result in results):
            raise RuntimeError("a reply was cut short")

    return wave


if __name__ == "__main__":
    parser = load_parser(__doc__)
    parser.add_argument("folder")
    parser.add_argument("--precision", choices=PROPERTIES, default="f32")
    given = parser.parse_args()
    wave = start(given.folder, given.clients, given.prompt, given.precision)
    print_rate(wave, given.clients, given.output)
