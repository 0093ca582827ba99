"""What families with experts share: the tensors' names, and the config of DeepSeek's router."""

from ...architecture import Architecture
from ...errors import StartupError
from ...layers.moe import MoeConfig
from ..family import BARE, Config, Spellings, Stored, read_positive, read_size, with_mlps
from .llama import LAYER

_PARTS = "gate", "up", "down"


def expert_names(
    *prefixes: str, projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, Spellings]:
    """Experts under any of `prefixes`: one by one, or stacked as transformers holds them."""
    stacked = "gate_up_proj", "gate_up_proj", "down_proj"
    return {
        f"expert_{part}": (
            *(f"{prefix}.{{expert}}.{single}" for prefix in prefixes),
            *(Stored(f"{prefix}.{stack}", BARE) for prefix in prefixes),
        )
        for part, single, stack in zip(_PARTS, projections, stacked, strict=True)
    }


def shared_expert_names(prefix: str) -> dict[str, Spellings]:
    return {f"shared_{part}": f"{prefix}.{part}_proj" for part in _PARTS}


MOE_NAMES = {"router": LAYER + "mlp.gate"} | expert_names(LAYER + "mlp.experts")
GATED_SHARED_NAMES = shared_expert_names(LAYER + "mlp.shared_expert") | {
    "shared_router": LAYER + "mlp.shared_expert_gate"
}
SIGMOID_MOE_NAMES = (
    MOE_NAMES
    | shared_expert_names(LAYER + "mlp.shared_experts")
    | {"router_correction": Stored(LAYER + "mlp.gate.e_score_correction_bias", BARE)}
)
MTP_LAYER = r"^model\.layers\.{layers}\."  # multi-token prediction, which follows the last layer

# transformers ignores these keys, but the code that is published with the models obeys them.
_ONLY_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def with_sigmoid_experts(
    arch: Architecture, config: Config, sparse: list[bool] | None = None
) -> Architecture:
    """Put DeepSeek-V3's mixture in the `sparse` layers: by default, all after the dense ones."""
    for key, value in _ONLY_VALUES.items():
        if config.get(key) not in (None, value):
            raise StartupError(f"config.json: {key} {config[key]!r} is not supported")
    size, shared = read_size(config, "moe_intermediate_size"), config.get("n_shared_experts", 1)
    moe = MoeConfig(
        experts=read_size(config, "num_local_experts", read_size(config, "n_routed_experts")),
        experts_per_token=read_size(config, "num_experts_per_tok", 8),
        intermediate_size=size,
        renormalize=bool(config.get("norm_topk_prob", True)),
        sigmoid=True,
        groups=read_size(config, "n_group", 1),
        groups_per_token=read_size(config, "topk_group", 1),
        routed_scale=read_positive(config, "routed_scaling_factor"),
        shared_size=size * read_size(config, "n_shared_experts", 1) if shared else 0,
    )
    _check_groups(moe)
    if sparse is None:
        dense = config["first_k_dense_replace"] or 0
        sparse = [index >= dense for index in range(len(arch.layers))]
    return with_mlps(arch, moe, sparse)


def _check_groups(moe: MoeConfig) -> None:
    size, rest = divmod(moe.experts, moe.groups)
    if rest or size < 2:
        raise StartupError(
            f"config.json: n_group must split {moe.experts} experts into equal groups of at least "
            f"2, got {moe.groups}"
        )
    if moe.groups_per_token > moe.groups:
        raise StartupError("config.json: topk_group is more than n_group")
    if moe.groups_per_token * size < moe.experts_per_token:
        raise StartupError("config.json: num_experts_per_tok is more than topk_group groups hold")
