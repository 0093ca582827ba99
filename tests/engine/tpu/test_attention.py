"""JAX's real attention kernel and our own kernels, through the TPU backend, interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.device.test_attention import check_rounding_to_fp8, check_rows_with_drafts
from tests.tpu_interpreter import PageCopies
from tokenloom.engine.architecture.state import PagedState
from tokenloom.engine.attention.backend import AttentionMetadata
from tokenloom.engine.attention.self_test import Case, plain_attention, run_case, tolerance
from tokenloom.engine.attention.tpu import TpuAttention

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreter")]

ROWS = ((0, 1), (15, 1), (150, 1), (0, 37), (128, 1), (61, 70))
CASES = {
    "grouped-heads": Case(4, 2, 32, "float32", rows=ROWS),
    "padded-heads-window-and-cap": Case(9, 3, 24, "bfloat16", 20, logit_softcap=1.5, rows=ROWS),
    "no-history": Case(2, 1, 128, "bfloat16", rows=((0, 9),)),  # so its first step is all padding
    "two-blocks-of-keys": Case(1, 1, 16, "float32", 150, rows=((400, 1), (100, 200))),
    "shared-head-of-512": Case(2, 1, 512, "bfloat16", rows=((70, 1), (3, 9)), shared=True),
    "sinks": Case(6, 2, 64, "float32", 128, rows=((300, 1), *ROWS, (200, 150)), sinks=True),
    "latent": Case(16, 1, 576, "bfloat16", rows=((1100, 1), (0, 1), (500, 40)), latent_size=512),
    "fp8-with-no-history": Case(2, 2, 80, "float32", None, 1.5, rows=((0, 1), (0, 40)), fp8=True),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_mixed_batch_is_plain_attention_despite_nan_in_unused_pages(case):
    out = run_case(TpuAttention(64), case)
    np.testing.assert_allclose(out, plain_attention(case), atol=tolerance(case))


def test_so_it_is_with_every_option_off():
    case = Case(2, 1, 16, "bfloat16", window=20, rows=((70, 1), (40, 9)))
    out = run_case(TpuAttention(16, write_kernel=False, tuned_blocks=False), case)
    np.testing.assert_allclose(out, plain_attention(case), atol=tolerance(case))


def test_fp8_rounds_to_nearest_saturates_and_keeps_nan_to_its_token(monkeypatch):
    check_rounding_to_fp8(TpuAttention(32), False, monkeypatch)


@pytest.mark.parametrize("sinks", [False, True], ids=["JAX's kernel", "our kernel"])
def test_rows_with_drafts_are_plain_attention_whatever_follows_a_token(sinks, monkeypatch):
    check_rows_with_drafts(TpuAttention(64), monkeypatch, sinks=sinks)


def batch_of(spans, table, page_size, tokens):
    """Row i holds the positions `spans[i]`, in the pages `table[i]`. One row is padding."""
    sizes, positions = [len(span) for span in spans], np.concatenate(spans)
    pages = table[np.repeat(range(len(spans)), sizes), positions // page_size]
    fields = (
        np.pad(positions, (0, tokens - len(positions))),
        np.pad(pages, (0, tokens - len(positions))),
        len(spans),
        0,
        np.cumsum([0, *sizes, 0]),
        [*(span.stop for span in spans), 0],
        [*range(len(spans)), 0],
        table,
    )
    return AttentionMetadata(*(jnp.asarray(field, jnp.int32) for field in fields))


def attend(backend, window, queries, keys, values, cache, batch, shared=False):
    state = PagedState(heads=1, kv_heads=1, head_size=128, window=window)
    plan = backend.plan(batch, state, queries.dtype.name)
    cache, writers_plan = backend.write(cache, keys, values, plan, state)
    return backend.attend(cache, queries, None, plan if shared else writers_plan, state), cache


@pytest.mark.parametrize(
    ("window", "first", "needed", "most_copies"),
    [
        (None, 8180, range(128), 128),
        (1024, 8180, range(111, 128), 20),
        (1024, 8128, range(111, 128), 40),
    ],
    ids=["full", "window", "window of a chunk"],
)
def test_a_row_copies_only_the_pages_of_its_window(window, first, needed, most_copies, monkeypatch):
    """Each page is filled with its own number, which is read from VMEM after each copy."""
    backend, copied, wait = TpuAttention(64), [], PageCopies.wait

    def record(copies):
        block = wait(copies)
        jax.debug.callback(lambda numbers: copied.extend(numbers.tolist()), block[:, 0, 1, 0])
        return block

    monkeypatch.setattr(PageCopies, "wait", record)
    jax.clear_caches()  # or the kernel's trace would hold another test's `record`
    table = np.arange(1, 129)[None]
    cache = jnp.broadcast_to(jnp.arange(-1.0, 128)[:, None, None, None], (129, 64, 2, 128))
    batch, new = batch_of([range(first, 8181)], table, 64, 64), jnp.zeros((64, 1, 128))
    out, _ = jax.jit(functools.partial(attend, backend, window))(new, new, new + 127, cache, batch)
    # With scores of zero, the output is the mean of the values in the window.
    values = (np.arange(first + 1) // 64)[-(window or 0) :]
    np.testing.assert_allclose(out[0], values.mean(), rtol=1e-5)
    jax.effects_barrier()
    assert set(copied) == set(needed)
    assert len(copied) <= most_copies


# A decode, two chunks that each cross a block of 32 queries, and a chunk of one token.
SPANS = range(20, 21), range(10, 50), range(0, 30), range(7, 8)
STARTS = np.cumsum([0, *map(len, SPANS)])
# A row's first token, a later one in each block of queries, its last, and the batch's last ones.
POISONED = [0], [1], [2], [31], [32], [40], [70], [71], [5, 20, 45], [75]


@pytest.fixture(scope="module")
def step():
    """Runs `SPANS` on the given queries, keys and values, after a random history."""
    backend, rng = TpuAttention(32), np.random.default_rng(0)
    cache = jnp.asarray(rng.normal(size=(9, 32, 2, 128)), "bfloat16")
    batch = batch_of(SPANS, np.arange(1, 9).reshape(4, 2), 32, 80)
    run = jax.jit(functools.partial(attend, backend, None))

    def step(inputs):
        out, _ = run(*jnp.asarray(inputs, "bfloat16"), cache, batch)
        return np.asarray(out, np.float32)[: STARTS[-1], 0]

    inputs = rng.normal(size=(3, 80, 1, 128)) / 3
    return step, inputs, step(inputs)


@pytest.mark.parametrize(
    ("part", "poison", "tokens"),
    [
        *(("keys", np.nan, tokens) for tokens in POISONED),
        *((part, bad, [20]) for part in ("keys", "values") for bad in (np.inf, -np.inf, 3e38)),
        ("values", np.nan, [20]),
        ("queries", np.nan, [20]),
        ("queries", np.inf, [20]),
    ],
    ids=str,
)
def test_a_nonfinite_token_changes_no_earlier_token_and_no_other_row(step, part, poison, tokens):
    step, inputs, clean = step
    inputs = inputs.copy()
    inputs[["queries", "keys", "values"].index(part), tokens, 0, :64] = poison
    affected = np.zeros(STARTS[-1], bool)
    for token in tokens:
        row_end = min(STARTS[token < STARTS], default=0)
        affected[token : token + 1 if part == "queries" else row_end] = True
    out = step(inputs)
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(out[~affected], clean[~affected])
    assert np.isnan(out[affected]).all()


def test_nor_does_it_in_a_layer_that_reads_anothers_pages():
    batch = batch_of([range(9)], np.array([[1]]), 32, 16)
    queries, keys, values = np.ones((3, 16, 1, 128), np.float32)
    keys[5] = np.nan
    run = jax.jit(functools.partial(attend, TpuAttention(32), None, shared=True))
    out, _ = run(queries, keys, values, jnp.zeros((2, 32, 2, 128)), batch)
    np.testing.assert_array_equal(out[:9, 0, 0], [1] * 5 + [np.nan] * 4)
