"""A tiny random checkpoint of each family, written by transformers, with its options on.

Each file here has `CONFIGS`, by name. A name is the `model_type`, unless the config gives one.
"""

import copy
import pkgutil
import shutil
from importlib import import_module

import torch
import transformers

from tests.families.shapes import TOKENS
from tests.families.shapes import WINDOW as WINDOW

CONFIGS = {
    name: {"model_type": name} | config
    for module in pkgutil.iter_modules(__path__)
    for name, config in getattr(import_module(f".{module.name}", __name__), "CONFIGS", {}).items()
}


def auto_class(config):
    """For some multimodal configs, `AutoModelForCausalLM` gives only the text half, or nothing."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save(folder, family, tokenizer_folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    settings = copy.deepcopy(TOKENS | CONFIGS[family] | changes)  # transformers edits nested ones
    config = transformers.AutoConfig.for_model(**settings)
    model = auto_class(config).from_config(config)
    buffers = {name: each for name, each in model.named_buffers() if name in model.state_dict()}
    for name, tensor in (dict(model.named_parameters()) | buffers).items():
        if tensor.is_floating_point():
            starts_at_one = tensor.ndim == 1 and bool((tensor == 1).all())  # as most norms do
            tensor.data = torch.randn_like(tensor) * 0.15 + starts_at_one
        if name.endswith("A_log"):  # so that a recurrent state remembers up to a hundred tokens
            tensor.data = torch.linspace(-5, -1, len(tensor))
    model.to(dtype).save_pretrained(folder, max_shard_size=200_000)
    for file in [*tokenizer_folder.glob("tokenizer*"), *tokenizer_folder.glob("*.jinja")]:
        shutil.copy(file, folder)
    return folder
