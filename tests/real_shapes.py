"""Models at their real layer shapes, cut in depth, for the checks that only lower or compile.

A family's shapes are the defaults of its config in transformers. Between them they have every
quantized format, and an FP8 cache.
"""

import functools
import json
import math
import re
import tempfile
from pathlib import Path

import transformers

from tokenloom.engine.runner.precompile import Tracer
from tokenloom.engine.runner.programs import Programs
from tokenloom.server.cli.config_file import read_config


def compressed(format, ignore=(), **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    return {
        "quantization_config": {"quant_method": "compressed-tensors", "format": format}
        | {"config_groups": {"group_0": group}, "ignore": ["lm_head", *ignore]}
    }


def quantized(method, **settings):
    return {"quantization_config": {"quant_method": method} | settings}


BLOCK_FP8 = quantized("fp8", weight_block_size=[128, 128], activation_scheme="dynamic")
CHANNEL_FP8 = compressed("float-quantized", num_bits=8, type="float", strategy="channel")
INT4 = compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=128)
INT8 = compressed("int-quantized", num_bits=8, type="int", strategy="channel")
LOCAL_AND_GLOBAL = ["sliding_attention", "full_attention"]
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | BLOCK_FP8,
    "qwen3_next": HYBRID,
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": LOCAL_AND_GLOBAL * 2}
    | {"num_kv_shared_layers": 2},
    "gemma4_text+experts": {"layer_types": LOCAL_AND_GLOBAL, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "gpt_oss": quantized("mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"]),
    "deepseek_v3": {"first_k_dense_replace": 1} | BLOCK_FP8,
    "glm4_moe": {"head_dim": 128} | CHANNEL_FP8,
    "phi3": quantized("awq", bits=4, group_size=128, version="gemm", zero_point=True),
    "granite": quantized("gptq", bits=4, group_size=128, sym=True, desc_act=False),
    "smollm3": {"no_rope_layers": [1, 0]} | INT4,
    "ministral": {"layer_types": LOCAL_AND_GLOBAL, "head_dim": 128} | INT8,
    "ministral3": quantized("fp8", weight_block_size=None, activation_scheme="static"),
    "glm4": {},
    "olmo2": {},
    "olmo3": {"layer_types": LOCAL_AND_GLOBAL},
}
FP8_CACHE = "glm4", "qwen3_next"
# Each method of speculation, with its family and the config of its drafter, if that has its own.
SPECULATION = {
    "ngram": ("gpt_oss", None),
    "mtp": ("qwen3_5_moe_text", None),
    "draft_model": ("qwen3_5_text", {"model_type": "qwen3", "hidden_size": 1024}),
    "eagle3": ("smollm3", {"model_type": "llama", "hidden_size": 2048, "draft_vocab_size": 32000}),
}
# What a trainer turns on, on families that between them have each kind of layer and of product.
TRAINING = {
    "lora": ("deepseek_v3", {"enable_lora": True}),
    "invariant": ("gemma4_text", {"batch_invariant": True}),
    "invariant+lora": ("qwen3_next", {"batch_invariant": True, "enable_lora": True}),
}
WIDE = 2**21  # fewer elements than any large matrix has, and more than a few tokens' activations


def settings_for(name):
    """`name` is in one of the tables above, or is a shipped config with perhaps `:int8`."""
    if name in TRAINING:
        return settings_for(TRAINING[name][0]) | TRAINING[name][1]
    if name in SPECULATION:
        return speculating(name)
    if name not in FAMILIES:
        file, _, quantization = name.partition(":")
        return read_config(file) | ({"quantization": quantization} if quantization else {})
    given = {"num_hidden_layers": 2} | FAMILIES[name]
    config = transformers.AutoConfig.for_model(name.partition("+")[0], **given)
    settings = {"model": name, "slice": "v6e-4", "architecture": json.dumps(config.to_dict())}
    settings |= {"max_model_len": 2048, "max_num_seqs": 64, "max_num_batched_tokens": 512}
    return settings | {"kv_cache_dtype": "fp8" if name in FP8_CACHE else "auto"}


def speculating(method):
    family, drafter = SPECULATION[method]
    settings, speculation = settings_for(family), {"method": method}
    if drafter:
        own = {"vocab_size": json.loads(settings["architecture"])["vocab_size"]}
        own |= {"num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 8}
        own |= {"intermediate_size": 3072, "head_dim": 128, "max_position_embeddings": 4096}
        if method == "eagle3":
            own["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
        (folder := Path(scratch().name) / method).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(own | drafter))
        speculation["model"] = str(folder)
    return settings | {"speculative_config": speculation}


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def layers_for_few_tokens(layout):
    _, *layers, _ = Tracer(layout, Programs(layout)).forward(layout.limits.token_buckets[0])
    return layers


def widened(lowered):
    """The float arrays as large as a weight matrix that a program makes outside its kernels."""
    made = re.findall(
        r"(?m)stablehlo\.(?:convert|multiply|bitcast_convert) .*tensor<([\dx]+)x(?:bf16|f16|f32)>$",
        lowered,
    )
    return [shape for shape in made if math.prod(map(int, shape.split("x"))) >= WIDE]
