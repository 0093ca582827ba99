"""The configs and tensor names of Gemma 4 and of Llama's near kin, against transformers."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests import families
from tests.reference import auto_class
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.models.registry import identify
from tokenloom.engine.models.tensors import count_weights, weight_groups

SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = "original_max_position_embeddings"


def sized(model_type, vocab, hidden, inner, layers, heads, kv_heads=None, **rest):
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": inner}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads} if kv_heads else {}
    return {"model_type": model_type} | sizes | rest


def inside(model_type, text, **rest):
    return {"model_type": model_type, "text_config": text} | rest


def gemma4(*sizes, text="gemma4_text", **rest):
    config = sized(text, 262_144, *sizes, final_logit_softcapping=30.0, **rest)
    return inside(text.removesuffix("_text"), config)


LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
LARGE |= {"use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
EXPERTS |= {"moe_intermediate_size": 704}
E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
E2B |= {"layer_types": ([SLIDING] * 4 + [FULL]) * 7}
FACTORS = {"short_factor": [1.0] * 48, "long_factor": np.geomspace(1, 48, 48).tolist()}
PHI4_MINI = {"max_position_embeddings": 131_072, "partial_rotary_factor": 0.75, ORIGINAL: 4096}
PHI4_MINI |= {"rope_scaling": FACTORS | {"type": "longrope"}, "tie_word_embeddings": True}
GRANITE = {"attention_multiplier": 1 / 128, "embedding_multiplier": 12.0, "logits_scaling": 16.0}
GRANITE |= {"residual_multiplier": 0.22, "rope_theta": 1e7, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", ORIGINAL: 8192}
DEVSTRAL = YARN | {"factor": 48.0, "rope_theta": 1e8, "llama_4_scaling_beta": 0.1}
DEVSTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0}
OLMO3 = {"rope_scaling": YARN | {"factor": 8.0, "attention_factor": 1.208}, "rope_theta": 500_000}
GLM4V = sized("glm4v_text", 151_552, 4096, 13_696, 40, 32, 2, partial_rotary_factor=0.5)
GLM4V |= {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
SMALL = 200, 256, 64, 8, 16

# These have the figures of the published models, less most keys that have their defaults.
PUBLISHED = {
    "Gemma 4 E2B": gemma4(1536, 6144, 35, 8, 1, **E2B),
    "Gemma 4 12B": gemma4(
        3840, 15_360, 48, 16, 8, text="gemma4_unified_text", num_global_key_value_heads=1, **LARGE
    ),
    "Gemma 4 26B": gemma4(2816, 2112, 30, 16, 8, num_global_key_value_heads=2, **LARGE, **EXPERTS),
    "Gemma 4 31B": gemma4(5376, 21_504, 60, 32, 16, num_global_key_value_heads=4, **LARGE),
    "Phi-4": sized("phi3", 100_352, 5120, 17_920, 40, 40, 10, rope_theta=250_000.0),
    "Phi-4 mini": sized("phi3", 200_064, 3072, 8192, 32, 24, 8, **PHI4_MINI),
    "Granite 3.3 8B": sized("granite", 49_159, 4096, 12_800, 40, 32, 8, **GRANITE),
    "SmolLM3": sized("smollm3", 128_256, 2048, 11_008, 36, 16, 4, rope_theta=5e6),
    "Devstral Small 2": inside(
        "mistral3",
        sized("ministral3", 131_072, 5120, 32_768, 40, 32, 8, rope_parameters=DEVSTRAL),
        tie_word_embeddings=False,
    ),
    "GLM-4 9B": sized("glm4", 151_552, 4096, 13_696, 40, 32, 2, rms_norm_eps=1e-5),
    "GLM-4.1V": inside("glm4v", GLM4V),
    "OLMo 2 7B": sized("olmo2", 100_352, 4096, 11_008, 32, 32, rope_theta=500_000),
    "OLMo 3.1 32B": sized("olmo3", 100_278, 5120, 27_648, 64, 40, 8, **OLMO3),
}
SPARSE = {
    **{
        name: {"model_type": name}
        for name in ("gemma4_text", "gemma4_unified_text", "ministral3", "glm", "glm4")
    },
    **{
        name: sized(name, *SMALL, pad_token_id=None)
        for name in ("phi3", "granite", "smollm3", "olmo2", "olmo3")
    },
    "ministral": sized("ministral", *SMALL, head_dim=16),
    "a Ministral that says mistral": sized(
        "mistral", *SMALL, head_dim=16, layer_types=[FULL, SLIDING] * 4
    ),
    "a Mistral inside mistral3": inside("mistral3", sized("mistral", *SMALL, sliding_window=None)),
    "mistral3, untied only inside": inside(
        "mistral3", sized("mistral", *SMALL, sliding_window=None, tie_word_embeddings=False)
    ),
    "glm4v, tied inside": inside("glm4v", GLM4V | {"tie_word_embeddings": True}),
    "glm46v": inside("glm46v", GLM4V),
    "LongRoPE's first name": sized("phi3", 200_064, 3072, 8192, 2, 24, **PHI4_MINI)
    | {"rope_scaling": FACTORS | {"type": "su", ORIGINAL: 99, "factor": 3.0}},
    "LongRoPE in a Llama": sized("llama", 200, 96, 64, 2, 1, max_position_embeddings=900)
    | {"rope_scaling": FACTORS | {"rope_type": "longrope", ORIGINAL: 300}},
    "an OLMo 3 with another base": sized("olmo3", *SMALL, rope_theta=777.0),
    "a Gemma 4 that ends in a sliding layer": gemma4(64, 64, 8, 8, num_global_key_value_heads=1),
    "a Gemma 4 with no wider heads": gemma4(64, 64, 6, 8, per_layer_config={}),
}


def count_text_weights(model):
    """A tied head counts once. A norm that all layers share counts for each, as we hold it."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    count = sum(tensor.numel() for tensor in decoder.state_dict().values())
    if norm := getattr(decoder, "per_layer_projection_norm", None):
        count += norm.weight.numel() * (len(decoder.layers) - 1)
    return count + head.weight.numel() * (head.weight is not decoder.embed_tokens.weight)


@pytest.mark.parametrize("name", PUBLISHED | SPARSE)
def test_a_config_means_what_transformers_makes_of_it(name, tmp_path):
    given = (PUBLISHED | SPARSE)[name]
    (tmp_path / "config.json").write_text(json.dumps(given))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    arch = identify(copy.deepcopy(given))[1]
    assert arch == identify(json.loads(config.to_json_string(use_diff=False)))[1]

    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    weights = sum(count_weights(arch, group.kind) for group in weight_groups(arch))
    assert weights == count_text_weights(model)

    decoder, text = model.get_decoder(), config.get_text_config()
    rope = type(decoder.rotary_emb)(text)
    usual = SLIDING if getattr(text, "sliding_window", None) else FULL
    types = getattr(text, "layer_types", None) or [usual] * len(arch.layers)
    for kind, layer, layer_type in zip(arch.layers, decoder.layers, types, strict=True):
        ours, theirs = kind.mixer, layer.self_attn
        assert (ours.head_size, ours.query_scale) == (theirs.head_dim, theirs.scaling)
        assert ours.window == (text.sliding_window if layer_type == SLIDING else None)
        assert bool(ours.rotary) == getattr(theirs, "use_rope", True)
        prefix = "" if hasattr(rope, "inv_freq") else f"{layer_type}_"
        if ours.rotary:
            frequencies = getattr(rope, f"{prefix}inv_freq")
            np.testing.assert_allclose(ours.rotary.frequencies, frequencies, rtol=1e-5)
            assert ours.rotary.scale == pytest.approx(getattr(rope, f"{prefix}attention_scaling"))


def read_all(folder):
    reader = Checkpoint(EngineConfig(model=str(folder))).reader()
    return [dict(reader(group)) for group in weight_groups(reader.arch)]


def rewritten(model, folder, change):
    tensors = {k: v for file in model.glob("*.safetensors") for k, v in load_file(file).items()}
    save_file(change(tensors), folder / "model.safetensors")
    shutil.copy(model / "config.json", folder)
    return folder


@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified", "mistral3", "glm4v"])
@pytest.mark.parametrize(
    ("decoder", "head"),
    [("model.language_model.", "lm_head."), ("language_model.model.", "language_model.lm_head.")],
)
def test_the_text_half_is_found_under_either_prefix(
    family, decoder, head, family_model, tmp_path, caplog
):
    model = family_model(family)
    config = transformers.AutoConfig.from_pretrained(model)
    loaded = auto_class(config).from_pretrained(model)
    tensors = {decoder + k: v.numpy() for k, v in loaded.get_decoder().state_dict().items()}
    tensors[head + "weight"] = loaded.lm_head.weight.detach().numpy()
    np.testing.assert_equal(
        read_all(rewritten(model, tmp_path, lambda _: tensors)), read_all(model)
    )
    assert "no use for" not in caplog.text


def test_the_keys_of_a_layer_that_shares_kv_may_be_stored(family_model, tmp_path, caplog):
    def with_keys(tensors):
        own = [name for name in tensors if "layers.2.self_attn" in name]
        return {name.replace(".2.", ".3."): tensors[name] for name in own} | tensors

    model = family_model("gemma4_text")
    np.testing.assert_equal(read_all(rewritten(model, tmp_path, with_keys)), read_all(model))
    assert "no use for" not in caplog.text


def test_gemma4s_experts_may_be_stored_under_moe(family_model, tmp_path, caplog):
    def one_by_one(tensors):
        stacked = [name for name in tensors if ".experts." in name]
        assert stacked
        for name in stacked:
            layer, module = name.split(".experts.")
            parts = module.removesuffix("_proj").split("_")
            for index, expert in enumerate(tensors.pop(name)):
                for part, matrix in zip(parts, np.split(expert, len(parts)), strict=True):
                    tensors[f"{layer}.moe.experts.{index}.{part}_proj.weight"] = matrix
        return tensors

    model = family_model("gemma4")
    np.testing.assert_equal(read_all(rewritten(model, tmp_path, one_by_one)), read_all(model))
    assert "no use for" not in caplog.text


def test_olmo3s_flat_rope_parameters_scale_the_full_layers_alone():
    config, theta = sized("olmo3", *SMALL), {"rope_theta": 777.0}
    flat = {"rope_parameters": OLMO3["rope_scaling"] | theta}
    by_type = {"rope_parameters": {FULL: flat["rope_parameters"], SLIDING: theta}}
    assert identify(config | flat)[1] == identify(config | by_type)[1]


LONGROPE = families.CONFIGS["phi3"]["rope_parameters"]


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip"),
        ("gemma4_text", {"per_layer_config": {"5": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma4_text", {"per_layer_config": {"4": {"head_dim": 8}}}, "num_kv_shared_layers"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4_text", {"num_kv_shared_layers": 9}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts"),
        ("gemma4_text", {"rope_scaling": YARN}, "rope_scaling"),
        ("gemma4_text", {"rope_parameters": YARN}, "rope_parameters"),
        ("gemma4_text", {"rope_parameters": {FULL: {}}}, SLIDING),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [1.0]}}, "long_factor"),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [1, 0, 1]}}, "short_factor"),
        ("phi3", {"rope_parameters": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("ministral3", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
        ("mistral3", {"text_config": sized("mistral", *SMALL, layer_types=[FULL])}, "layer_types"),
        ("glm4v", {"text_config": {"model_type": "glm4v_moe_text"}}, "glm4v_moe_text"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("olmo3", {"rope_parameters": YARN | {FULL: {}}}, "rope_parameters"),
        (
            "olmo3",
            {"head_dim": 96, "rope_scaling": FACTORS | {"rope_type": "longrope"}},
            "longrope",
        ),
    ],
)
def test_a_value_that_is_not_applied_is_refused_by_name(family, change, named):
    with pytest.raises(StartupError, match=named):
        identify(families.CONFIGS[family] | change)
