import functools

import jax
import numpy as np
import pytest

from tests.engine.helpers import needs_cpu_kernels
from tests.engine.kernels.cpu.helpers import normal
from tests.engine.kernels.cpu.helpers import three_threads as three_threads
from tokenloom.engine.kernels.cpu.low_rank import add_low_rank, pack_factors

pytestmark = needs_cpu_kernels
ROWS, INPUTS, ROOM = 41, 37, 24
RANKS = [(24, 0, 3), (1, 17, 16), (0, 5, 0)]  # by slot and part


@functools.partial(jax.jit, static_argnames=("widths", "activation"))
def adapted(x, base, live, slots, a, b, residual, experts, widths, activation):
    stack = jax.vmap(pack_factors)(a, b)
    options = {"activation": activation, "residual": residual, "experts": experts}
    return add_low_rank(x, base, live, slots, stack, widths, **options)


@pytest.mark.parametrize(
    ("widths", "activation", "experts"),
    [((530, 7, 33), None, 0), ((530, 530), "silu", 0), ((19,), "silu", 0), ((21, 21), "silu", 3)],
)
def test_each_row_gains_its_own_adapters_term(widths, activation, experts):
    rng, count, choices = np.random.default_rng(0), max(experts, 1), 2 if experts else 1
    a = [normal(part, 3, count, ROOM, INPUTS) / INPUTS**0.5 for part in range(len(widths))]
    b = [
        normal(5 + part, 3, count, width, ROOM)
        * (np.arange(ROOM) < np.array(RANKS)[:, part, None, None, None])
        for part, width in enumerate(widths)
    ]
    slots = rng.integers(-1, 3, ROWS, np.int32)
    chosen = rng.integers(0, count, (ROWS, choices), np.int32)
    x, base = normal(10, ROWS, INPUTS), normal(11, ROWS, choices, sum(widths))

    own = slots[:, None], chosen
    terms = [
        np.einsum("ti,tcri,tcor->tco", np.float64(x), each_a[own], each_b[own])
        for each_a, each_b in zip(a, b, strict=True)
    ]
    expected = base + np.concatenate(terms, -1) * (slots >= 0)[:, None, None]
    if activation:
        gate, *up = np.split(expected, len(widths), -1)
        expected = gate / (1 + np.exp(-gate)) * (up[0] if up else 1)
    residual = None if experts else normal(12, ROWS, expected.shape[-1])
    if not experts:
        base, chosen, expected = base[:, 0], None, expected[:, 0] + residual

    def run(live):
        return adapted(x, base, live, slots, a, b, residual, chosen, widths, activation)[:live]

    whole = np.asarray(run(ROWS))
    np.testing.assert_allclose(whole, expected, atol=1e-4, rtol=1e-5)
    for live in 1, 6, 19:
        np.testing.assert_array_equal(run(live), whole[:live])
