"""Writes tiny random targets, and heads for them in the published formats."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families, tiny
from tests.heads.reference import Eagle3, Mtp, Target

IDS = "eagle_aux_hidden_state_layer_ids"
MTP_SHARD = "model-mtp.safetensors"


def save_target(folder, family, **changes):
    """One of tests/families, with no tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    families.save(folder, family, folder, **changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    return Target(families.auto_class(config).from_pretrained(folder, attn_implementation="eager"))


def randomised(head):
    """Norms start at values that would hide a mix-up, and experts are left uninitialised."""
    torch.manual_seed(1)
    for tensor in head.parameters():
        starts_at_one = tensor.ndim == 1 and bool((tensor == 1).all())
        tensor.data = torch.randn_like(tensor) * 0.15 + starts_at_one
    return head


def make_mtp(target):
    return randomised(Mtp(target))


def mtp_tensors(head, stacked=True):
    """Checkpoints hold a mixture's experts either `stacked`, or one by one."""
    tensors = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    experts = "mtp.layers.0.mlp.experts"
    if not stacked:
        gate, up = tensors.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
        for name, stack in (
            ("gate", gate),
            ("up", up),
            ("down", tensors.pop(f"{experts}.down_proj")),
        ):
            tensors |= {f"{experts}.{i}.{name}_proj.weight": x.clone() for i, x in enumerate(stack)}
    return tensors


def in_fp8(folder, tensors):
    """Quantize as Qwen does, with a scale for each block of the layer's matrices but not of `fc`.

    The given tensors are rounded alike, in place, and the config.json in `folder` is told.
    """
    stored = dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            scale = torch.rand(len(weight) // 32, weight.shape[1] // 32) / 100 + 0.01
            spread = scale.repeat_interleave(32, 0).repeat_interleave(32, 1)
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            weight.copy_(stored[name].float() * spread)
    stated = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tiny.edit_json(folder / "config.json", quantization_config=stated)
    return stored


def add_mtp(folder, tensors):
    """Put the head in the target's checkpoint, as one more shard if that has an index."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        single = folder / "model.safetensors"
        save_file({name: x.clone() for name, x in load_file(single).items()} | tensors, single)
        return
    save_file(tensors, folder / MTP_SHARD)
    content = json.loads(index.read_text())
    content["weight_map"] |= dict.fromkeys(tensors, MTP_SHARD)
    index.write_text(json.dumps(content))


def eagle3_layer(target, **changes):
    """The config of the head's layer, whose heads and rotary base are not the target's."""
    return {
        "hidden_size": target.config.hidden_size,
        "vocab_size": target.config.vocab_size,
        "intermediate_size": 100,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 8,
        "rms_norm_eps": 1e-3,
        "rope_theta": 700.0,
    } | changes


def make_eagle3(target, layer, taps, drafted=None, **options):
    return randomised(Eagle3(target, layer, taps, drafted, **options))


def save_eagle3(folder, head, layer, speculators=False, **config):
    """As SpecForge saves a head, or as `speculators` does. `config` is added to config.json."""
    tensors, layer = head.state_dict(), {"model_type": "llama"} | layer
    config["draft_vocab_size"] = None if head.drafted is None else len(head.drafted)
    if speculators:
        tensors = {name.replace("midlayer.", "layers.0."): x for name, x in tensors.items()}
        config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config |= {"transformer_layer_config": layer, "target_hidden_size": None}
    else:
        config |= layer | {"architectures": ["LlamaForCausalLMEagle3"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
