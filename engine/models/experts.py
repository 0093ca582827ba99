"""The names that checkpoints give to routers and experts."""

from .family import BARE, Spellings, Stored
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
