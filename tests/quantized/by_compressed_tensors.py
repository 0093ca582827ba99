"""The compressed-tensors package as a writer. It also decides which modules its config matches."""

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

from tests.quantized import matrices

IGNORED = ["lm_head", r"re:.*\.gate$"]


def group(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def writer(*groups, ignore=IGNORED):
    def write(tensors):
        model = _as_modules(tensors)
        named = {f"group_{index}": each for index, each in enumerate(groups)}
        config = QuantizationConfig(config_groups=named, ignore=ignore)
        apply_quantization_config(model, config, show_progress=False)
        chosen = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
        for module in chosen.values():
            _choose_scales(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        quantized = {
            f"{name}.{part}": tensor.clone()
            for name, module in chosen.items()
            for part, tensor in module.state_dict().items()
        }
        settings = compressor.quantization_config.model_dump(mode="json") | {"ignore": ignore}
        compressor.decompress_model(model)
        return quantized, {f"{n}.weight": m.weight.data for n, m in chosen.items()}, settings

    return write


def _as_modules(tensors):
    """A tree of modules with the checkpoint's names. Transformers' own stacks the experts."""
    root = torch.nn.Module()
    for name in matrices(tensors):
        parent, (*path, last) = root, name.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        weight = tensors[f"{name}.weight"]
        if "embed" in name:
            module = torch.nn.Embedding(*weight.shape)
        else:
            module = torch.nn.Linear(*weight.shape[::-1], bias=False)
        module.weight.data = weight.clone()
        parent.add_module(last, module)
    return root.requires_grad_(False)


def _choose_scales(module):
    """Random ranges near the weights' own, so that no two groups share a scale."""
    low, high = (
        bound * (0.5 + 0.5 * torch.rand(module.weight_scale.shape))
        for bound in module.weight.aminmax()
    )
    scale, zero = calculate_qparams(low, high, module.quantization_scheme.weights)
    module.weight_scale.copy_(scale)
    module.weight_zero_point.copy_(zero)
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(1)
