"""OLMo 2, which norms each branch's output and not its input, and OLMo 3, which adds windows."""

from dataclasses import replace

from ...architecture import Architecture
from ..family import Config, Family, read_sliding_layers, read_window, with_mixers
from ..rope_scaling import for_layer_type
from .llama import LAYER, NAMES, describe_plain, with_attention_bias

_NAMES = {name: stored for name, stored in NAMES.items() if name != "mlp_norm"} | {
    "attention_post_norm": LAYER + "post_attention_layernorm",
    "mlp_post_norm": LAYER + "post_feedforward_layernorm",
}
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_OLMO3_THETA = 5e5


def describe_olmo2(config: Config) -> Architecture:
    arch = with_attention_bias(describe_plain(config), config)
    return replace(with_mixers(arch, qk_norm_across_heads=True), pre_norms=False, post_norms=True)


def describe_olmo3(config: Config) -> Architecture:
    # In transformers, `rope_scaling` and `rope_theta` apply to the full layers alone.
    given = config.get("rope_parameters") or {}
    if given and not given.keys() & {"full_attention", "sliding_attention"}:
        # Early releases of transformers 5 saved one set, whose base is that of every layer.
        theta = given.get("rope_theta", config["rope_theta"])
        given = {"full_attention": given, "sliding_attention": {"rope_theta": theta}}
    by_type = given | {
        "full_attention": (given.get("full_attention") or {}) | (config.get("rope_scaling") or {}),
        "sliding_attention": {"rope_theta": _OLMO3_THETA} | (given.get("sliding_attention") or {}),
    }
    arch, local = (
        describe_olmo2(for_layer_type({**config, "rope_parameters": by_type}, slides))
        for slides in (False, True)
    )
    sliding = read_sliding_layers(config, lambda index: (index + 1) % 4 != 0)
    rotary = local.layers[0].mixer.rotary
    return with_mixers(arch, sliding, rotary=rotary, window=read_window(config))


OLMO2 = Family(
    architecture="Olmo2ForCausalLM",
    model_type="olmo2",
    describe=describe_olmo2,
    names=_NAMES,
    defaults=_DEFAULTS,
)
OLMO3 = Family(
    architecture="Olmo3ForCausalLM",
    model_type="olmo3",
    describe=describe_olmo3,
    names=_NAMES,
    defaults=_DEFAULTS | {"rope_theta": _OLMO3_THETA, "sliding_window": 4096},
)
