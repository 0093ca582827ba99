"""FP8 and MXFP4, as transformers' own quantiser and dequantisers have them."""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.quantized import matrices


def fp8(block, skipped=(), scale_name="weight_scale_inv", **settings):
    """With no `block`, each matrix has one scale, and a static one for its inputs."""

    def write(tensors):
        routers = [name for name in matrices(tensors) if name.endswith("gate")]
        left = ["lm_head", *routers, *skipped]
        quantized, widened = {}, {}
        for name in matrices(tensors, "embed", "visual", "vision", "lm_head", *skipped):
            if name in routers:
                continue
            key, weight = f"{name}.weight", tensors[f"{name}.weight"]
            shape = block(weight) if callable(block) else block
            config = FineGrainedFP8Config(
                weight_block_size=shape, scale_fmt=settings.get("scale_fmt", "float")
            )
            quantizer = SimpleNamespace(quantization_config=config)
            parts = Fp8Quantize(quantizer).convert({key: [weight]})
            values, scales = parts[key], parts[f"{key}_scale_inv"]
            widened[key] = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
            quantized |= {key: values, f"{name}.{scale_name}": scales}
            if block is None:
                quantized[f"{name}.{scale_name}"] = scales.reshape(())
                quantized[f"{name}.activation_scale"] = torch.tensor(0.1)
        stated = {"weight_block_size": None if callable(block) else block}
        stated |= {"quant_method": "fp8", "modules_to_not_convert": left}
        return quantized, widened, stated | settings

    return write


def mxfp4(tensors):
    """gpt-oss's experts, as random codes and scales. The quantiser needs a GPU."""
    quantized, widened = {}, {}
    for name in (name for name, tensor in tensors.items() if tensor.ndim == 3):
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return quantized, widened, {"quant_method": "mxfp4", "modules_to_not_convert": left}
