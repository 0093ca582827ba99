"""Kernels run for real on their own platform. On a CPU the GPU's runs in Triton's interpreter."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tokenloom.engine.architecture.state import PagedState
from tokenloom.engine.attention import self_test
from tokenloom.engine.attention.backend import AttentionMetadata
from tokenloom.engine.attention.gpu import GpuAttention
from tokenloom.engine.attention.gpu_split_kv import WorkItems
from tokenloom.engine.attention.self_test import (
    MANY_TOKENS,
    Case,
    error_in_tolerances,
    plain_attention,
    run_case,
    tolerance,
    with_drafts,
)
from tokenloom.engine.attention.xla import XlaAttention
from tokenloom.engine.attention.xla_cpu import CpuAttention
from tokenloom.engine.runner.backends.backend_selector import backend_named

PLATFORM = jax.default_backend()
ROWS = ((0, 1), (15, 1), (300, 1), (0, 37), (128, 1), (61, 70))
CASES = {
    "grouped": Case(8, 2, 32, "float32", rows=ROWS),
    "odd-sizes": Case(9, 3, 24, "bfloat16", rows=ROWS),
    "window-and-cap": Case(2, 2, 16, "float32", window=20, logit_softcap=1.5, rows=ROWS),
    "sinks-in-fp8": Case(4, 2, 24, "float32", window=40, rows=ROWS, sinks=True, fp8=True),
    "shared-latent": Case(6, 1, 28, "float32", rows=ROWS, latent_size=20, shared=True),
}
REAL_SIZES = {
    "llama": Case(32, 8, 128, "bfloat16"),
    "qwen2": Case(28, 4, 128, "bfloat16"),
    "gemma": Case(8, 1, 256, "bfloat16"),
    "gpt2": Case(12, 12, 64, "bfloat16"),
    "gpt-oss": Case(64, 8, 64, "bfloat16", window=128, sinks=True),
    "gemma4": Case(32, 4, 512, "bfloat16", shared=True),
    "deepseek": Case(128, 1, 576, "bfloat16", latent_size=512),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
needs_triton = pytest.mark.skipif(PLATFORM == "tpu", reason="needs a GPU or the interpreter")


@each_case
def test_the_xla_backend_is_plain_attention(case):
    backend = XlaAttention(16, decode_rows=2, decode_keys=32, prefill_queries=16, prefill_keys=48)
    np.testing.assert_allclose(run_case(backend, case), plain_attention(case), atol=tolerance(case))


@pytest.mark.skipif(PLATFORM != "cpu", reason="its layout suits only a CPU")
@pytest.mark.parametrize("page_size", [16, 12])
@each_case
def test_the_cpu_backend_is_plain_attention_despite_nan_in_unused_pages(case, page_size):
    backend = CpuAttention(page_size, decode_keys=32, decode_blocks=3, prefill_keys=48)
    np.testing.assert_allclose(run_case(backend, case), plain_attention(case), atol=tolerance(case))


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("few_tokens", [0, 128], ids=["two-launches", "one-launch"])
@each_case
def test_the_gpu_kernel_is_plain_attention_despite_nan_in_unused_pages(case, few_tokens):
    backend = backend_named("gpu", 12 if case.logit_softcap else 16, PLATFORM)
    narrow, wide = (tiling._replace(keys=32) for tiling in (backend.narrow, backend.wide))
    backend = replace(backend, narrow=narrow, wide=wide, few_tokens=few_tokens)
    assert error_in_tolerances(backend, case) <= 1


@pytest.mark.slow
@needs_triton
def test_the_gpu_kernel_is_plain_attention_on_a_step_of_many_tokens():
    case = Case(4, 2, 16, "float32", rows=MANY_TOKENS)
    assert error_in_tolerances(backend_named("gpu", 16, PLATFORM), case) <= 1


def check_rows_with_drafts(backend, monkeypatch, **options):
    """Two rows end in drafts that are not finite, which must spoil only their own results."""
    case = with_drafts(Case(8, 2, 16, "float32", 150, rows=((70, 1), (3, 20)), **options))
    expected, inputs = plain_attention(case), self_test.draw_inputs(case)
    assert case.rows[1:3] == ((1020, 5), (63, 2))
    queries, keys, values = inputs[1]
    queries[3], keys[1023], values[1023], values[1024] = np.nan, np.nan, np.inf, np.nan
    inputs[2][2][64] = -np.inf
    expected[[4, 5, 7]] = np.nan
    monkeypatch.setattr(self_test, "draw_inputs", lambda case: inputs)
    np.testing.assert_allclose(run_case(backend, case), expected, atol=tolerance(case))


@pytest.mark.parametrize("name", ["xla", "auto"])
def test_rows_with_drafts_are_plain_attention_whatever_follows_a_token(name, monkeypatch):
    check_rows_with_drafts(backend_named(name, 16, PLATFORM), monkeypatch)


def test_so_they_are_in_xlas_groups_of_tiles(monkeypatch):
    check_rows_with_drafts(XlaAttention(16, draft_tiles=3), monkeypatch, sinks=True)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("few_tokens", [0, 64], ids=["two-launches", "one-launch"])
def test_so_they_are_on_a_gpu(few_tokens, monkeypatch):
    backend = backend_named("gpu", 16, PLATFORM)
    narrow, wide = (each._replace(blocks=32) for each in (backend.narrow, backend.wide))
    backend = replace(backend, narrow=narrow, wide=wide, few_tokens=few_tokens)
    check_rows_with_drafts(backend, monkeypatch)


@pytest.mark.parametrize("tokens", [16, 512])
def test_on_a_gpu_a_row_with_drafts_reads_its_keys_once_in_a_decodes_splits(tokens):
    backend, state = GpuAttention(16), REAL_SIZES["llama"].state

    def narrow_items(span, draft_count):
        batch = ragged_batch([span], tokens, rows=4)._replace(draft_count=draft_count)
        plan = jax.jit(lambda batch: backend.plan(batch, state, "bfloat16"))(batch)
        counts = WorkItems(*np.asarray(plan.items[0])).token_count
        return counts[counts > 0].tolist()

    assert narrow_items(range(8191, 8192), None) == [1] * 128
    assert narrow_items(range(8184, 8192), 1) == [8] * 128


def check_rounding_to_fp8(backend, latent, monkeypatch):
    """With a window of 1 a token's result is its own value, so a NaN must reach no other token."""
    case = Case(2, 1, 48 if latent else 32, "float32", 1, rows=((0, 40),), fp8=True)
    case = replace(case, latent_size=32 if latent else None)
    exact = np.arange(127, dtype=np.uint8).view(case.cache_dtype).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    magnitudes = np.concatenate([exact, ties, ties * 1.01, ties * 0.99, [464, 480, 1e4, 3e38]])
    inputs = self_test.draw_inputs(case)
    monkeypatch.setattr(self_test, "draw_inputs", lambda case: inputs)
    queries, keys, values = *inputs[0][:2], inputs[0][-1][:, 0, :32]
    queries[..., :32] = 0
    values[:] = np.resize([*magnitudes, *-magnitudes], (40, 32))
    expected = values.clip(-448, 448).astype(case.cache_dtype).astype(np.float32)
    values[33, 3], values[35, 0], keys[37, 0, -1], keys[39, 0, 1] = np.nan, -np.inf, np.inf, np.nan
    expected[33::2] = np.nan
    np.testing.assert_allclose(run_case(backend, case)[:, 1], expected, rtol=1e-6)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("name", ["xla", "auto"])
def test_fp8_rounds_to_nearest_saturates_and_keeps_nan_to_its_token(name, latent, monkeypatch):
    check_rounding_to_fp8(backend_named(name, 32, PLATFORM), latent, monkeypatch)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("has_fp8", [False, True])
def test_so_it_does_on_a_gpu_with_or_without_the_type(has_fp8, monkeypatch):
    from tokenloom.engine.kernels.gpu import launch

    supported = launch.has_fp8()
    monkeypatch.setattr(launch, "has_fp8", lambda: has_fp8 and supported)
    backend = backend_named("gpu", 16, PLATFORM)
    backend = replace(backend, narrow=backend.narrow._replace(blocks=1))
    check_rounding_to_fp8(backend, has_fp8, monkeypatch)


@pytest.mark.slow
@needs_triton
def test_the_gpu_kernel_divides_a_group_of_heads_that_is_larger_than_a_tile():
    backend = backend_named("gpu", 16, PLATFORM)
    narrow, wide = (each._replace(rows=16, blocks=8) for each in (backend.narrow, backend.wide))
    case = Case(40, 2, 16, "float32", rows=((70, 1), (3, 2)), sinks=True)
    assert error_in_tolerances(replace(backend, narrow=narrow, wide=wide), case) <= 1


@pytest.mark.parametrize(
    ("few_tokens", "draft_count"),
    [(0, None), (96, None), (0, 1)],
    ids=["two-launches", "one-launch", "drafts"],
)
def test_the_gpus_work_covers_each_token_within_its_room(few_tokens, draft_count):
    backend, rng = GpuAttention(16, few_tokens=few_tokens), np.random.default_rng(0)
    plan = jax.jit(backend.plan, static_argnums=(1, 2))
    for window in [None, 100] * 100:
        state = PagedState(heads=512, kv_heads=128, head_size=16, window=window)
        sizes = np.diff([0, *sorted(rng.choice(np.arange(1, 96), rng.integers(1, 7), False))])
        sizes[: rng.integers(len(sizes) + 1)] = 1
        cached = rng.choice([0, 63, 64, 1000, 100_000], len(sizes))
        batch = ragged_batch(list(map(range, cached, cached + sizes)), tokens=96, rows=6)
        batch = batch._replace(draft_count=draft_count)
        _, launches, lines = jax.tree.map(np.asarray, plan(batch, state, "bfloat16"))
        written = {}  # line: token
        for item in (WorkItems(*column) for items in launches for column in items.T):
            for offset in range(item.token_count):
                token = item.first_token + offset
                assert batch.positions[token] == item.first_position + offset
                assert written.setdefault(item.first_partial + offset, token) == token
        read = {
            first + split * stride: token
            for token, (first, stride, splits) in enumerate(lines.T)
            for split in range(splits)
        }
        assert read == written
        assert set(read.values()) == set(range(sizes.sum()))
        assert max(read) < backend._launches(batch, state, "bfloat16")[-1].bounds.end_partial(96)


@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize(
    "contexts", [[120_000], [120_001], [120_000, 1100, 1100, 1100], [2000] * 16], ids=str
)
def test_the_gpus_blocks_get_even_shares_of_the_keys_that_are_seen(contexts, window):
    backend = GpuAttention(16)
    state = PagedState(heads=32, kv_heads=16, head_size=128, window=window)
    batch = ragged_batch([range(n - 1, n) for n in contexts], tokens=16, rows=16)
    plan = jax.jit(lambda batch: backend.plan(batch, state, "bfloat16"))(batch)
    items = WorkItems(*np.asarray(plan.items[0]))
    seen = [np.arange(n)[-(window or n) :] for n in contexts]
    blocks = np.array([len(np.unique(keys // backend.narrow.keys)) for keys in seen])
    even = max(1, blocks.sum() * state.kv_heads / backend.narrow.blocks)
    real = items.token_count > 0
    whole = blocks[items.slot[real]]
    shares = np.ceil(whole / items.splits[real])
    assert even / 2 <= shares.min() <= shares.max() < even + 1
    assert (items.split[real] * shares < whole).all()  # no item starts past the end


def ragged_batch(spans, tokens, rows):
    sizes = [len(span) for span in spans]
    positions = np.concatenate([*spans, np.zeros(tokens - sum(sizes), int)])
    decodes = next((row for row, size in enumerate(sizes) if size > 1), len(sizes))
    starts = np.cumsum([0, *sizes, *[0] * (rows - len(sizes))])
    return AttentionMetadata(
        positions, None, len(sizes), decodes, starts, None, np.arange(rows), None
    )


@pytest.mark.skipif(PLATFORM == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize(("fp8", "drafts"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("case", REAL_SIZES.values(), ids=REAL_SIZES)
def test_the_platforms_kernel_at_the_sizes_of_real_models(case, fp8, drafts):
    case = replace(case, rows=((5000, 1), *ROWS, (900, 600)), fp8=fp8)
    case = with_drafts(case) if drafts else case
    assert error_in_tolerances(backend_named("auto", 64, PLATFORM), case) <= 1


@pytest.mark.skipif(PLATFORM != "gpu", reason="needs a GPU")
def test_the_gpu_kernel_reads_pages_that_lie_beyond_4_gib():
    page_bytes = 16 * 2 * 8 * 128 * 2
    case = Case(32, 8, 128, "bfloat16", rows=ROWS, first_page=2**32 // page_bytes)
    out = run_case(backend_named("gpu", 16, PLATFORM), case)
    np.testing.assert_allclose(out, plain_attention(case), atol=tolerance(case))
