"""What follows from config.json alone: each module's method, the memory, and the refusals."""

import json
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import transformers
from jax.sharding import Mesh

from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig, Numerics
from tokenloom.engine.distributed.sharding import AXIS
from tokenloom.engine.layers.linear import quantized
from tokenloom.engine.loader.assemble import abstract_weights
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.models.tensors import methods_of, weight_groups
from tokenloom.engine.runner.backends.quantized_self_test import quantized_products

# One layer with the widths of Qwen3-30B-A3B.
MIXTURE = {"model_type": "qwen3_moe", "vocab_size": 1024, "num_hidden_layers": 1}
MIXTURE |= {"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768}
MIXTURE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8}
HYBRID = {
    "model_type": "qwen3_5_moe",
    "text_config": MIXTURE
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"shared_expert_intermediate_size": 512},
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}


def compressed(layout="pack-quantized", settings=None, **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    stated = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return stated | {"ignore": ["lm_head"]} | (settings or {})


def opened(folder, settings, config=MIXTURE, **flags):
    """The folder has no weights, so nothing here can depend on them."""
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return Checkpoint(EngineConfig(model=str(folder), **flags))


EXPERTS = {"expert_gate", "expert_up", "expert_down"}
SHARED = {"shared_gate", "shared_up", "shared_down"}
ATTENTION = {"query", "output_gate", "key", "value", "out"}
DELTA = {"delta_query", "delta_key", "delta_value", "delta_gate", "delta_out"}
GATES = {"delta_beta", "delta_time"}
LINEAR = "model.language_model.layers.0.linear_attn"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            FP8 | {"modules_to_not_convert": [f"{LINEAR}.in_proj_a", f"{LINEAR}.in_proj_b"]},
            [set(), DELTA | EXPERTS | SHARED, ATTENTION | EXPERTS | SHARED],
        ),
        (
            FP8 | {"ignored_layers": ["model.layers.1", "*.shared_expert.*", "mlp.gate"]},
            [set(), DELTA | GATES | EXPERTS, set()],
        ),
        (
            AWQ | {"modules_to_not_convert": ["model.layers.0.", "self_attn", "gate"]},
            [set(), set(), EXPERTS | SHARED],
        ),
        (
            GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}},
            [set(), EXPERTS, EXPERTS],
        ),
        (
            GPTQ | {"lm_head": True, "modules_in_block_to_quantize": [["self_attn.k_proj"]]},
            [{"head"}, set(), {"key"}],
        ),
        (
            compressed(settings={"ignore": [f"{LINEAR}.out_proj", "re:.*(mlp|self_attn)"]}),
            [{"head"}, DELTA - {"delta_out"} | GATES, set()],
        ),
        ({"quant_method": "mxfp4"}, [set(), EXPERTS, EXPERTS]),
        (compressed("dense", {"config_groups": None, "kv_cache_scheme": {}}), [set()] * 3),
    ],
)
def test_the_lists_of_a_multimodal_config_choose_the_modules(settings, expected, tmp_path):
    arch = opened(tmp_path, settings, HYBRID).arch
    assert [set(methods_of(arch, group.kind)) for group in weight_groups(arch)] == expected


def test_the_settings_may_stand_in_the_text_config(tmp_path):
    nested = HYBRID | {"text_config": HYBRID["text_config"] | {"quantization_config": AWQ}}
    assert opened(tmp_path, None, nested).arch == opened(tmp_path, AWQ, HYBRID).arch


@pytest.mark.parametrize("kernels", ["cpu", "xla", "gpu", "tpu"])
@pytest.mark.parametrize(
    ("settings", "bytes_a_weight"),
    [
        (FP8, 1 + 4 / 128**2),
        (AWQ, 0.5 + 2.5 / 128),
        (compressed(group_size=32), 0.5 + 2 / 32),
    ],
)
def test_devices_hold_a_layer_at_about_its_stored_size(settings, bytes_a_weight, kernels, tmp_path):
    """Four devices cut each expert's 768 inputs inside groups of 128."""
    weights = 128 * 3 * 2048 * 768 + 2 * 2048 * (32 + 4) * 128
    if kernels == "tpu":  # its kernel pads a device's 192 inputs to whole tiles, 256
        weights += 128 * 2048 * 4 * 64
    platform = "cpu" if kernels == "xla" else kernels
    numerics = Numerics("bfloat16", platform, kernels=kernels, quantized_kernel=platform != "cpu")
    mesh = Mesh(np.array(jax.devices()[:4]), (AXIS,))
    (layer,) = abstract_weights(opened(tmp_path, settings).arch, numerics, mesh).layers
    held = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in layer.leaves)
    assert 1 <= held / (weights * bytes_a_weight) < 1.06


@pytest.mark.parametrize("devices", [1, 8])
def test_start_up_tests_the_products_that_the_kernel_gets(devices, tmp_path, monkeypatch):
    packed = set()

    def pack(matrix):
        packed.add((matrix.format, matrix.inputs, matrix.values.ndim == 3))
        return matrix

    kernel = SimpleNamespace(pack=pack)
    monkeypatch.setattr(quantized, "accelerator_kernel", lambda platform: (kernel, {}))
    sizes = {"moe_intermediate_size": 2880, "shared_expert_intermediate_size": 11008}
    arch = opened(tmp_path, AWQ, HYBRID | {"text_config": HYBRID["text_config"] | sizes}).arch
    mesh = Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    abstract_weights(arch, Numerics("bfloat16", "gpu", quantized_kernel=True), mesh)
    assert set(quantized_products(arch, devices)) == packed


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"modelopt \(NVFP4\)"),
        ({"quant_method": "auto-round", "bits": 4}, "auto-round"),
        ({"bits": 4}, "unnamed"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype is fp4"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"bits": 3}, "awq of 3 bits"),
        (AWQ | {"zero_point": False}, "no zero points"),
        (GPTQ | {"bits": 2}, "gptq of 2 bits"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 3}}}, "gptq of 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 24}, "groups of 24"),
        (GPTQ | {"desc_act": True}, "experts quantised in activation order"),
        (GPTQ | {"dynamic": {"-:.*gate_proj": {}}}, "gate and up"),
        (compressed("nvfp4-pack-quantized", type="float"), "nvfp4-pack-quantized"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "dense format"),
        (compressed(num_bits=3), "int of 3 bits"),
        (compressed(strategy="tensor_group"), "by tensor_group"),
        (compressed(settings={"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24"),
        (compressed(settings={"transform_config": {"config_groups": {"u": {}}}}), "transform"),
        ({"quant_method": "gptq"}, "lacks 'bits'"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "cannot be used"),
        (FP8 | {"weight_block_size": 128}, "cannot be used"),
        ("awq", "cannot be used"),
    ],
)
def test_another_variant_is_refused_by_name(settings, named, tmp_path):
    with pytest.raises(StartupError, match=named):
        opened(tmp_path, settings)


def test_formats_that_keep_their_settings_elsewhere_are_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="MLX"):
        opened(tmp_path, None, MIXTURE | {"quantization": {"bits": 4, "group_size": 64}})
    (tmp_path / "hf_quant_config.json").write_text("{}")
    with pytest.raises(StartupError, match="modelopt"):
        opened(tmp_path, None)


def test_gemma_4s_table_for_each_layer_is_refused_if_it_is_quantized(tmp_path):
    settings = compressed()
    settings["config_groups"]["group_0"]["targets"] = ["Embedding"]
    config = transformers.AutoConfig.for_model("gemma4_text").to_dict()
    with pytest.raises(StartupError, match="quantised per_layer_embedding"):
        opened(tmp_path, settings, config)


def test_the_flag_must_agree_with_the_checkpoint(tmp_path):
    assert opened(tmp_path, AWQ, quantization="awq").arch == opened(tmp_path, AWQ).arch
    for flag in "int8", "gptq":
        with pytest.raises(StartupError, match=f"already quantised, with awq.*{flag}"):
            opened(tmp_path, AWQ, quantization=flag)
    with pytest.raises(StartupError, match=r"--quantization fp8 needs.*not quantised"):
        opened(tmp_path, None, quantization="fp8")
