"""AWQ and GPTQ, packed and unpacked by auto-round's layers.

Importing it patches transformers, which is our reference, so it runs in a process of its own:
python -m tests.quantized.by_auto_round '[[SOURCE, FOLDER, SETTINGS], ...]'
"""

import json
import re
import sys
from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

from tests.quantized import matrices, rewrite


def _grid(weight, bits, size, spread):
    """Random scales and zero points [outputs, groups], which roughly cover the weights."""
    shape = len(weight), 1 if size == -1 else -(-weight.shape[1] // size)
    scales = (weight.std() * (4 + 3 * torch.rand(shape)) / 2**bits).half().float()
    return scales, torch.randint(-spread, max(spread, 1), shape) + 2 ** (bits - 1)


def _awq(linear, settings):
    size = settings["group_size"]
    scales, zeros = _grid(linear.weight, 4, size, 4)
    layer = WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T, zeros.T, "cpu")
    widened = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
    return layer.state_dict(), widened.T


def _gptq(linear, settings):
    bits, size, inputs = settings["bits"], settings["group_size"], linear.in_features
    version = qlinear_torch if settings.get("checkpoint_format") == "gptq_v2" else qlinear_torch_zp
    layer = version.QuantLinear(bits, size, inputs, linear.out_features, bias=False)
    layer.device = "cpu"
    spread = 0 if settings["sym"] else 8 if version is qlinear_torch else 4  # version 1 has no 0
    layer.pack(linear, *_grid(linear.weight, bits, size, spread), device="cpu")
    order = torch.randperm(inputs) if settings.get("desc_act") else torch.arange(inputs)
    layer.register_buffer("g_idx", (order // layer.group_size).int())
    stored, rows = layer.state_dict(), []
    # With a `g_idx`, its forward pass takes no more outputs than inputs. So it reads 32 at a time.
    for start in range(0, linear.out_features, 32):
        layer.outfeatures, layer.qweight = 32, stored["qweight"][:, start : start + 32]
        layer.scales = stored["scales"][:, start : start + 32].float()
        layer.qzeros = stored["qzeros"].split(bits, dim=1)[start // 32]
        rows.append(layer(torch.eye(inputs)).T)
    return stored, torch.cat(rows)


def writer(settings):
    def write(tensors):
        quantized, widened = {}, {}
        skipped = ["embed", "wpe", "wte"] + ["lm_head"] * (not settings.get("lm_head"))
        for name in matrices(tensors, *skipped):
            rules = settings.get("dynamic", {})
            rule = next((rule for rule in rules if re.match(rule[2:], name)), "")
            if name.endswith(".gate") or rule.startswith("-:"):
                continue
            weight, conv1d = tensors[f"{name}.weight"], ".c_" in name  # GPT-2's are transposed
            linear = torch.nn.Linear(*weight.shape if conv1d else weight.shape[::-1], bias=False)
            linear.weight.data = weight.T if conv1d else weight
            pack = _awq if settings["quant_method"] == "awq" else _gptq
            parts, weight = pack(linear, settings | rules.get(rule, {}))
            quantized |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
            widened[f"{name}.weight"] = weight.T if conv1d else weight
        return quantized, widened, settings

    return write


if __name__ == "__main__":
    torch.manual_seed(0)
    for source, folder, settings in json.loads(sys.argv[1]):
        rewrite(Path(source), Path(folder), writer(settings))
