"""What a token costs in each backend's cache, and which cases start-up checks."""

import math
from dataclasses import replace

import pytest

from tests.device.test_attention import REAL_SIZES
from tokenloom.engine import StartupError
from tokenloom.engine.attention.cache import page_shapes
from tokenloom.engine.attention.cpu import NativeAttention
from tokenloom.engine.attention.gpu import GpuAttention
from tokenloom.engine.attention.self_test import SHORT_WINDOW, Case, cases_for
from tokenloom.engine.attention.tpu import TpuAttention
from tokenloom.engine.attention.xla import XlaAttention
from tokenloom.engine.attention.xla_cpu import CpuAttention

FP8 = "float8_e4m3fn"


def token_bytes(backend, state, dtype):
    arrays = page_shapes(backend(64), 1, state, dtype)
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays) / 64


@pytest.mark.parametrize(
    "backend", [NativeAttention, CpuAttention, XlaAttention, GpuAttention, TpuAttention]
)
def test_a_cache_has_little_padding_and_fp8_halves_it(backend):
    columns = {
        REAL_SIZES["llama"]: 2 * 8 * 128,
        REAL_SIZES["gemma"]: 2 * 256,
        REAL_SIZES["gemma4"]: 2 * 4 * 512,
        REAL_SIZES["gpt-oss"]: 2 * 8 * 64,
        replace(REAL_SIZES["gpt-oss"], heads=8, kv_heads=1): 2 * 64,
        Case(32, 8, 64, "bfloat16"): 2 * 8 * 64,
        REAL_SIZES["deepseek"]: 640 if backend is TpuAttention else 576,
    }
    for case, expected in columns.items():
        assert token_bytes(backend, case.state, "bfloat16") == 2 * expected, case
        assert token_bytes(backend, case.state, FP8) == expected, case


def test_a_latent_key_with_no_rotary_part_is_refused():
    with pytest.raises(StartupError, match="latent"):
        token_bytes(XlaAttention, replace(REAL_SIZES["deepseek"].state, head_size=512), FP8)


def test_start_up_checks_each_way_of_attending_once():
    local, full = Case(8, 2, 256, "bfloat16", 512, fp8=True), Case(8, 1, 512, "bfloat16", fp8=True)
    layers = [local, local, full, replace(local, window=1024), replace(full, shared=True)]
    others = [replace(REAL_SIZES[name], fp8=True) for name in ("gpt-oss", "deepseek")]
    found = cases_for([case.state for case in layers + others], "bfloat16", FP8)
    assert found == [replace(local, window=SHORT_WINDOW), replace(full, shared=True), *others]
