"""The configs and tensor names of the families with experts. test_each_family.py runs them."""

import copy
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests import families
from tests.engine.models.test_families import SIZES
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.models.registry import identify
from tokenloom.engine.models.tensors import weight_groups

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
DEEPSEEK = SIZES | {
    "max_position_embeddings": 163_840,
    "rope_theta": 50_000,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
KIMI_K2 = DEEPSEEK | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}


@pytest.mark.parametrize(
    ("family", "old"),
    [
        *((family, SIZES) for family in ("gpt_oss", "deepseek_v3", "glm4_moe", "glm4_moe_lite")),
        *((family, {"text_config": SIZES}) for family in ("kimi_k25", "glm4v_moe")),
        ("gpt_oss", SIZES | {"rope_scaling": YARN, "rope_theta": 9000, "num_experts": 32}),
        ("gpt_oss", SIZES | {"rope_scaling": None, "rope_parameters": None}),
        ("deepseek_v3", DEEPSEEK | {"num_local_experts": 64, "q_lora_rank": None}),
        ("glm4_moe", SIZES | {"rope_theta": 1e6, "partial_rotary_factor": 0.25}),
        ("glm4_moe_lite", SIZES | {"first_k_dense_replace": 3, "partial_rotary_factor": 1.0}),
        ("glm4v_moe", {"text_config": SIZES | {"tie_word_embeddings": True}}),
        ("kimi_k25", {"text_config": KIMI_K2}),
    ],
)
def test_an_old_or_sparse_config_means_what_transformers_makes_of_it(family, old):
    new = transformers.AutoConfig.for_model(family, **copy.deepcopy(old)).to_dict()
    assert identify(old | {"model_type": family}) == identify(new)


def test_kimi_is_known_by_the_names_that_it_is_published_under():
    _, deepseek = identify(DEEPSEEK | {"model_type": "deepseek_v3"})
    outer = {"architectures": ["KimiK25ForConditionalGeneration"], "tie_word_embeddings": False}
    for config in KIMI_K2, KIMI_K2 | {"architectures": None}, outer | {"text_config": KIMI_K2}:
        assert identify(config)[1] == deepseek


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"index_topk": 2048}),
        ("deepseek_v3", {"llama_4_scaling": {"beta": 0.1}}),
        ("deepseek_v3", {"qk_rope_head_dim": 7}),
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v3", {"n_group": 12}),
        ("deepseek_v3", {"topk_group": 5}),
        ("deepseek_v3", {"num_experts_per_tok": 7}),
        ("deepseek_v3", {"n_shared_experts": -1}),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "hashed"]}),
        ("gpt_oss", {"swiglu_limit": None}),
        ("gpt_oss", {"sliding_window": None}),
        ("gpt_oss", {"layer_types": ["full_attention", "chunked_attention"]}),
    ],
    ids=str,
)
def test_a_value_that_cannot_be_applied_is_refused_by_name(family, change):
    with pytest.raises(StartupError, match=next(iter(change))):
        identify(families.CONFIGS[family] | change)


def stored_tensors(model):
    return {k: v for file in model.glob("*.safetensors") for k, v in load_file(file).items()}


def loaded_tensors(model):
    reader = Checkpoint(EngineConfig(model=str(model))).reader()
    return [dict(reader(group)) for group in weight_groups(reader.arch)]


@pytest.mark.parametrize(
    ("family", "single"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.up_proj.weight"),
        ("deepseek_v3", "model.layers.1.mlp.experts.3.up_proj.weight"),
        ("kimi_k25", "language_model.model.blocks.0.mlp.experts.3.up_proj.weight"),
        ("glm4v_moe", "model.language_model.layers.0.mlp.experts.3.up_proj.weight"),
    ],
)
def test_experts_are_read_one_by_one_or_stacked(family, single, family_model, tmp_path, caplog):
    model = family_model(family)
    loader = families.auto_class(transformers.AutoConfig.from_pretrained(model))
    loader.from_pretrained(model).save_pretrained(tmp_path, save_original_format=False)
    assert single in stored_tensors(model)
    assert any(name.endswith("experts.gate_up_proj") for name in stored_tensors(tmp_path))
    np.testing.assert_equal(loaded_tensors(tmp_path), loaded_tensors(model))
    assert "no use for" not in caplog.text


def test_kimis_layers_are_read_under_their_published_name(family_model, tmp_path):
    """It is "layers", where transformers writes "blocks"."""
    model = family_model("kimi_k25")
    shutil.copy(model / "config.json", tmp_path)
    tensors = {k.replace("l.blocks.", "l.layers."): v for k, v in stored_tensors(model).items()}
    assert "language_model.model.layers.0.self_attn.kv_b_proj.weight" in tensors
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(loaded_tensors(tmp_path), loaded_tensors(model))


@pytest.mark.parametrize(
    ("family", "extra", "warns"),
    [
        ("deepseek_v3", "model.layers.2.eh_proj.weight", False),
        ("deepseek_v3", "model.layers.1.eh_proj.weight", True),
        ("glm4_moe", "model.layers.2.shared_head.norm.weight", False),
        ("glm4v_moe", "model.language_model.layers.1.enorm.weight", False),
    ],
)
def test_only_the_prediction_layer_is_left_out_quietly(
    family, extra, warns, family_model, tmp_path, caplog
):
    shutil.copy(family_model(family) / "config.json", tmp_path)
    tensors = stored_tensors(family_model(family)) | {extra: np.ones(64, np.float32)}
    save_file(tensors, tmp_path / "model.safetensors")
    loaded_tensors(tmp_path)
    assert ("no use for" in caplog.text) == warns
