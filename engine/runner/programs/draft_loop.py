"""A draft model's whole round for a lone request, which ends once it is unsure of its drafts.

It serves only the CPU kernels. There a pass is dear beside a step, a dispatch takes a core from the
kernels, and a loop makes no host wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ....sampling.ops.state import SamplerState
from ....sampling.rows import Logprobs
from ....sampling.shapes import Array, Float, Int
from .forward import Caches
from .recent import Recent
from .sampling import Sampling


class _Round(NamedTuple):
    made: Int[Array, ""]
    chance: Float[Array, ""]  # that all the drafts so far are accepted
    recent: Recent
    page_tables: list[Array]
    caches: Caches


def draft_loop(forward: Callable[..., Any], sampling: Sampling) -> Callable[..., Any]:
    """`forward` is the draft model's whole forward pass."""

    def draft_while_sure(
        weights: Any,
        packed: Int[Array, "passes size"],
        rows: Int[Array, "passes rows 3"],
        rule: Int[Array, "3"],
        state: SamplerState,
        recent: Recent,
        page_tables: list[Array],
        caches: Caches,
    ) -> tuple[Array, Recent, list[Array], Caches]:
        """`rule` is the bits of three floats, as `StoppingRule` lists them."""
        most, floor, enough = lax.bitcast_convert_type(rule, jnp.float32)

        def one_pass(so_far: _Round) -> _Round:
            made, chance, recent, tables, caches = so_far
            (hidden, _), tables, caches = forward(weights, packed[made], tables, recent, caches)
            recent, logprobs = sampling.draw_drafts(
                weights.embed_and_head, [], hidden, rows[made], state, recent, Logprobs.RAW
            )
            chance *= floor + (1 - floor) * jnp.exp(logprobs[0])
            return _Round(made + 1, chance, recent, tables, caches)

        made, _, recent, page_tables, caches = lax.while_loop(
            lambda so_far: (so_far.made < most) & (so_far.chance >= enough),
            one_pass,
            _Round(jnp.int32(0), jnp.float32(1), recent, page_tables, caches),
        )
        return made, recent, page_tables, caches

    return draft_while_sure
