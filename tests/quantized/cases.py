"""A tiny checkpoint of each format and variant: its family, and who writes it how."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import torch

from tests import families
from tests.quantized import by_transformers, rewrite
from tests.quantized.by_compressed_tensors import group, writer

# On four devices the KV heads are repeated, the 192 inputs of `out` are cut inside groups, and
# each kind of MLP is padded.
_SIZES = {"num_attention_heads": 4, "head_dim": 48, "intermediate_size": 192, "vocab_size": 384}
_ONE_LAYER = {"num_hidden_layers": 1}
SIZES = {
    **dict.fromkeys(("qwen2", "llama", "mixtral"), _SIZES | _ONE_LAYER),
    "qwen3_moe": _SIZES | {"moe_intermediate_size": 128},
    "gemma3": {},
    "gpt_oss": _ONE_LAYER,
    "deepseek_v3": {"moe_intermediate_size": 32, "q_lora_rank": 64, "first_k_dense_replace": 0}
    | _ONE_LAYER,
    "phi3": _ONE_LAYER,
    "qwen3_5_moe": {
        "text_config": families.CONFIGS["qwen3_5_moe"]["text_config"]
        | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
    },
    "gpt2": {"n_inner": 96},
}
_FP8, _INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
_INT8 = {"type": "int", "num_bits": 8}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}

CASES = {
    "fp8 by block": ("qwen3_moe", by_transformers.fp8([32, 64], ["layers.0.self_attn.k_proj"])),
    "fp8 by block, Qwen3.5": (
        "qwen3_5_moe",
        by_transformers.fp8([32, 32], ["in_proj_a", "in_proj_b"]),
    ),
    "fp8 by block, DeepSeek": ("deepseek_v3", by_transformers.fp8([8, 32])),
    "fp8 with E8M0 scales": ("llama", by_transformers.fp8([32, 32], scale_fmt="ue8m0")),
    "mxfp4": ("gpt_oss", by_transformers.mxfp4),
    "fp8 by tensor": ("gemma3", by_transformers.fp8(None, activation_scheme="static")),
    "fbgemm": (
        "llama",
        by_transformers.fp8(
            lambda weight: [1, weight.shape[1]], (), "weight_scale", quant_method="fbgemm_fp8"
        ),
    ),
    "float-quantized": (
        "qwen2",
        writer(group(activations=_FP8 | _BY_TOKEN, **_FP8, strategy="channel")),
    ),
    "float-quantized by tensor": ("llama", writer(group(activations=_FP8, **_FP8))),
    "naive-quantized, short blocks": (
        "llama",
        writer(group(**_FP8, strategy="block", block_structure=[128, 128])),
    ),
    "int-quantized": (
        "mixtral",
        writer(group(activations=_INT8 | _BY_TOKEN, **_INT8, strategy="channel", symmetric=False)),
    ),
    "pack-quantized": ("mixtral", writer(group(**_INT4, group_size=64, symmetric=False))),
    "pack-quantized, 8 bits": ("llama", writer(group(**_INT8, group_size=32, symmetric=False))),
    "mxfp4-pack-quantized": (
        "mixtral",
        writer(group(type="float", num_bits=4, group_size=32, scale_dtype=torch.uint8)),
    ),
    # Fused modules differ, and the embeddings, the head and the router are quantized too.
    "several config groups": (
        "qwen3_moe",
        writer(
            group(["Linear", "Embedding"], **_INT4, group_size=32),
            group([r"re:.*(k_proj|0\.mlp\.up_proj)"], **_FP8, strategy="channel"),
            group(["model.layers.1.self_attn.k_proj"], **_INT8, strategy="channel"),
            ignore=[r"re:.*0\.self_attn\.v_proj"],
        ),
    ),
    "awq": ("mixtral", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "awq, fused tensors": ("phi3", {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "gptq": ("qwen3_moe", _GPTQ | {"dynamic": {"-:.*0.*attn": {}, "+:.*down": {"bits": 8}}}),
    "gptq, desc_act": ("qwen2", _GPTQ | {"desc_act": True, "sym": False, "group_size": 32}),
    "gptq v2": (
        "llama",
        _GPTQ | {"checkpoint_format": "gptq_v2", "sym": False, "group_size": 128, "lm_head": True},
    ),
    "gptq, 8 bits": ("gpt2", _GPTQ | {"bits": 8, "sym": False, "group_size": -1}),
}


class Checkpoints:
    """Writes each case when it is first asked for. Its folder holds `quantized` and `widened`."""

    def __init__(self, root, tokenizer_folder):
        self._root, self._tokenizer_folder = root, tokenizer_folder
        self.source = functools.cache(self._save)

    def _save(self, family):
        folder = self._root / "sources" / family
        return families.save(folder, family, self._tokenizer_folder, **SIZES[family])

    def __getitem__(self, case):
        family, how = CASES[case]
        if not (folder := self._root / case).exists():
            if callable(how):
                source = self.source(family)
                torch.manual_seed(0)
                rewrite(source, folder, how)
            else:
                self._run_auto_round()
        return folder

    def _run_auto_round(self):
        jobs = [
            [str(self.source(family)), str(self._root / case), how]
            for case, (family, how) in CASES.items()
            if not callable(how)
        ]
        command = [sys.executable, "-m", "tests.quantized.by_auto_round", json.dumps(jobs)]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
