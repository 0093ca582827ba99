"""Writes a model's weights in FP8 or int4 with the compressed-tensors package, rounding to nearest.

There is no calibration: each scale comes from its weights' own range. The head is left as it is.
"""

import argparse

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTS = {
    "fp8": ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"}),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "group_size": 64}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("format", choices=WEIGHTS)
    parser.add_argument("out")
    flags = parser.parse_args()
    file_format, weights = WEIGHTS[flags.format]
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.bfloat16)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = QuantizationConfig.model_validate({"config_groups": groups, "ignore": ["lm_head"]})
    apply_quantization_config(model.requires_grad_(False), config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            grouped = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
            scale, _ = calculate_qparams(grouped.amin(-1), grouped.amax(-1), scheme.weights)
            module.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=file_format)
    compressor.compress_model(model)
    model.save_pretrained(flags.out)
    compressor.update_config(flags.out)
    AutoTokenizer.from_pretrained(flags.model).save_pretrained(flags.out)


if __name__ == "__main__":
    main()
