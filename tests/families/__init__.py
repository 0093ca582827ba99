"""A tiny random checkpoint of each family, written by transformers, with its options on.

Each file here has `CONFIGS`, by name. A name is the `model_type`, unless the config gives one.
"""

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


def save(folder, family, tokenizer_folder, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**TOKENS | CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        starts_at_one = parameter.ndim == 1 and "bias" not in name and "gemma" not in family
        parameter.data = torch.randn_like(parameter) * 0.15 + starts_at_one
    model.to(dtype).save_pretrained(folder, max_shard_size=200_000)
    for file in [*tokenizer_folder.glob("tokenizer*"), *tokenizer_folder.glob("*.jinja")]:
        shutil.copy(file, folder)
    return folder
