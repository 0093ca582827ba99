"""Adapters that peft saves, and what peft makes of them."""

import copy
import warnings

import peft
import torch

from tests.reference import Reference


def save_adapter(base, folder, seed=0, strength=0.1, **options):
    """`base` is a `Reference`. Returns one for the same model under a new, random adapter."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base.model), config)
        for name, tensor in model.named_parameters():
            if "lora_" in name:
                tensor.data = torch.randn_like(tensor) * strength
        model.save_pretrained(folder)
    return with_model(base, model.eval())


def with_model(base, model):
    adapted = Reference.__new__(Reference)
    adapted.tokenizer, adapted.model = base.tokenizer, model
    return adapted
