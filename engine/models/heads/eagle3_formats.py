"""Reads the published forms of an EAGLE-3 head.

The authors' and SpecForge's have a flat Llama config, and call the layer `midlayer`. That of the
speculators library nests the layer's config, and calls it `layers.0`.
"""

from collections.abc import Collection
from dataclasses import replace

from ...architecture import Architecture
from ...errors import StartupError
from ...layers.mlp import DenseConfig
from ..families.llama import LLAMA, NAMES, describe_plain
from ..family import (
    BARE,
    Config,
    Family,
    Stored,
    read_positive,
    read_size,
    read_sliding_layers,
    read_window,
    refuse_if_set,
    with_mixers,
)
from .eagle3 import Eagle3Kind
from .head import HeadArchitecture

_IDS = "eagle_aux_hidden_state_layer_ids"
_LAYER = "layers.0."
_NAMES = {module: name.removeprefix("model.") for module, name in NAMES.items()} | {
    "token_norm": _LAYER + "input_layernorm",
    "feature_norm": _LAYER + "hidden_norm",
    "merge": "fc",
    "taps_norm": "input_norm",
    "draft_offsets": Stored("d2t", BARE),
}
# NVIDIA's exports state these in `eagle_config`. Other values mean another arrangement of norms.
_ONLY_VALUES = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def eagle3_family(taps: int = 0) -> Family:
    return replace(
        LLAMA,
        names=_NAMES | {f"tap_norm_{index}": f"fc_norm.{index}" for index in range(taps)},
        renames={"model.midlayer.": _LAYER, "midlayer.": _LAYER, "model.": ""},
        unused=r"\.inv_freq$|^t2d$|^verifier_",  # these two serve only in training
    )


def describe_eagle3(
    config: Config, target: Architecture, stored: Collection[str] | None = None
) -> HeadArchitecture:
    """`stored` has the names of the head's tensors, as `eagle3_family` spells them.

    They settle what config.json leaves open, or what training ignores in it: the biases, the QK
    norms, and whether the embeddings and the LM head are the target's.
    """
    is_speculator = "speculators_model_type" in config
    config = _flatten(config)
    options = config.get("eagle_config") or {}
    arch = _describe_layer(config, target)

    def has(name: str, guess: object) -> bool:
        name = name.format(layer=0)
        return bool(guess) if stored is None else any(each.startswith(name) for each in stored)

    if not has(_LAYER + "hidden_norm.", True):
        raise StartupError("it has no hidden_norm, so it is no EAGLE-3 head; EAGLE-1 is not read")
    arch = with_mixers(
        arch,
        qkv_bias=has(_LAYER + "self_attn.q_proj.bias", config.get("attention_bias")),
        out_bias=has(_LAYER + "self_attn.o_proj.bias", config.get("attention_bias")),
        qk_norm=has(_LAYER + "self_attn.q_norm.", config.get("model_type") == "qwen3"),
    )
    mlp_bias = has(_LAYER + "mlp.down_proj.bias", config.get("mlp_bias"))
    merges = bool(options.get("use_aux_hidden_state", True))
    taps = _read_taps(config, len(target.layers)) if merges else (len(target.layers),)
    drafts = read_size(config, "draft_vocab_size", arch.vocab_size)
    is_reduced, is_resized = drafts != arch.vocab_size, arch.hidden_size != target.hidden_size
    if drafts > arch.vocab_size:
        raise StartupError("config.json: draft_vocab_size is more than vocab_size")
    if is_resized and not merges:
        raise StartupError("with no use_aux_hidden_state, its hidden size must be the model's")
    own_head = is_reduced or is_resized or has("lm_head.", config.get("draft_vocab_size"))
    kind = Eagle3Kind(
        arch.layers[0].mixer,
        DenseConfig(intermediate_size=arch.layers[0].mlp.intermediate_size, bias=mlp_bias),
        tap_count=len(taps) if merges else 0,
        tap_size=target.hidden_size,
        merge_bias=has("fc.bias", False),
        norm_all_taps=merges and bool(config.get("norm_before_fc", options.get("norm_before_fc"))),
        norm_each_tap=merges and bool(config.get("fc_norm")),
        norm_before_residual=bool(config.get("norm_before_residual", is_speculator)),
        norm_output=bool(config.get("norm_output")),
        own_embedding=is_resized or has("embed_tokens.", is_speculator),
        draft_vocab_size=drafts if own_head else None,
        has_offsets=is_reduced or (own_head and has("d2t", False)),
    )
    return HeadArchitecture(replace(arch, layers=(kind,)), taps)


def _flatten(config: Config) -> Config:
    if (algorithm := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise StartupError(f"config.json: speculators_model_type is {algorithm!r}, not 'eagle3'")
    return {**LLAMA.defaults, **config, **(config.get("transformer_layer_config") or {})}


def _describe_layer(config: Config, target: Architecture) -> Architecture:
    if (count := read_size(config, "num_hidden_layers", 1)) != 1:
        raise StartupError(
            f"it has {count} layers, and an EAGLE-3 head has one; for a whole model, the method is "
            "draft_model"
        )
    options = config.get("eagle_config") or {}
    for key, value in _ONLY_VALUES.items():
        if options.get(key, value) != value:
            raise StartupError(f"config.json: {key} {options[key]!r} is not supported")
    for level in config, options:
        refuse_if_set(level, "parallel_drafting", "kv_lora_rank")
    if options.get("parallel_draft_step", 1) != 1:
        raise StartupError("config.json: a parallel_draft_step above 1 is not supported")
    # Some heads copy the layer types of their model.
    types = (config.get("layer_types") or ["full_attention"])[:1]
    config = {**config, "num_hidden_layers": 1, "layer_types": types}
    (slides,) = read_sliding_layers(config, lambda _: False)
    arch = describe_plain(config, read_window(config) if slides else None, partial_rotary=True)
    heads, kv_heads = arch.layers[0].mixer.head_counts
    if heads % kv_heads:
        raise StartupError(f"config.json: {kv_heads} KV heads do not divide {heads} heads")
    if arch.rotary_switch:
        raise StartupError("config.json: longrope is not supported in a head")
    tapped = read_size(config, "target_hidden_size", arch.hidden_size)
    for what, own, wanted in (
        ("hidden size", tapped, target.hidden_size),
        ("vocabulary", arch.vocab_size, target.vocab_size),
    ):
        if own != wanted:
            raise StartupError(
                f"it was trained for a {what} of {own:,}, and the model's is {wanted:,}"
            )
    # Many heads state the 2,048 tokens that they were trained on. Beyond those they guess worse.
    return replace(
        arch,
        context_length=target.context_length,
        tied_embeddings=False,
        logit_scale=read_positive(config, "logit_scale", 1),
    )


def _read_taps(config: Config, layers: int) -> tuple[int, ...]:
    """The same key counts in two ways, by where it stands.

    In `eagle_config`, as SpecForge and SGLang have it, it names the layers whose outputs are read.
    At the top level, as speculators and vLLM have it, it names those whose inputs are.
    """
    nested = (config.get("eagle_config") or {}).get(_IDS)
    stated = nested or config.get(_IDS)
    if not stated:
        if not 2 < layers // 2 < layers - 3:
            raise StartupError(
                f"config.json has no {_IDS}, and the model's {layers} layers are too few for the "
                "usual three"
            )
        return 2, layers // 2, layers - 3
    if not isinstance(stated, list) or not all(type(each) is int for each in stated):
        raise StartupError(f"config.json: {_IDS} must be a list of integers, got {stated!r}")
    taps = sorted({each + bool(nested) for each in stated})
    if len(taps) < len(stated) or taps[0] < 0 or taps[-1] > layers:
        raise StartupError(
            f"config.json: {_IDS} {stated} must name different layers of the model's {layers}"
        )
    return tuple(taps)
