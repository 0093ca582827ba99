"""Triton compiles the GPU's kernels for real cards, which needs neither a card nor JAX's plugin."""

import re
import subprocess
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

triton = pytest.importorskip("triton")
import triton.language as tl

from tests.device.test_attention import REAL_SIZES, ragged_batch
from tokenloom.engine.architecture.state import PagedState
from tokenloom.engine.attention.gpu import GpuAttention
from tokenloom.engine.attention.self_test import draw_sinks
from tokenloom.engine.kernels.gpu import launch
from tokenloom.engine.kernels.gpu.grouped_matmul import ragged_dot
from tokenloom.engine.runner.backends.fallback import describe_failure

A10, H100 = 86, 90
SHARED_MEMORY = {A10: 99 * 1024, H100: 227 * 1024}  # what one thread block may take


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def attend_and_multiply(q, kv, cache, batch, rows, experts, sizes):
    backend = GpuAttention(16)
    state = PagedState(heads=32, kv_heads=8, head_size=128, window=4096, logit_softcap=50.0)
    cache, plan = backend.write(cache, kv, kv, backend.plan(batch, state, "bfloat16"), state)
    products = [ragged_dot(x, experts, sizes, False) for x in (rows[:8], rows)]
    return backend.attend(cache, q, None, plan, state), products


def compiled_for(capability, monkeypatch):
    """Returns a list that gains each kernel as it is traced."""
    kernels = []

    def compile_kernel(wanted, capability, real=launch.compile_kernel):
        kernels.append(real(wanted, capability))
        return kernels[-1]

    monkeypatch.setattr(launch, "_capability", lambda: capability)
    monkeypatch.setattr(launch, "compile_kernel", compile_kernel)
    monkeypatch.setattr(launch, "ptx_for", launch.ptx_for.__wrapped__)
    monkeypatch.setattr(launch, "cache_folder", lambda _: None)
    return kernels


def large_batch():
    return ragged_batch([range(512)], tokens=512, rows=4)._replace(
        write_pages=array(512, dtype="int32"), page_table=array(4, 512, dtype="int32")
    )


@pytest.mark.slow
@pytest.mark.parametrize("capability", [A10, H100])
def test_the_kernels_fit_the_card_and_use_its_fast_paths(capability, monkeypatch, tmp_path):
    kernels, batch = compiled_for(capability, monkeypatch), large_batch()
    traced = jax.jit(lambda *arguments: attend_and_multiply(*arguments)).trace(
        *(array(512, 32, 128), array(512, 8, 128), array(999, 16, 16, 128), batch),
        *(array(512, 2048), array(8, 2048, 1536, dtype="int8"), array(8, dtype="int32")),
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("__gpu$xla.gpu.ptx") == len(kernels) == 5
    narrow_product, wide_product, decode, prefill, merge = (each.asm["ptx"] for each in kernels)
    for ptx in narrow_product, wide_product, decode, prefill:
        assert "cp.async.cg" in ptx  # the loads are pipelined, 16 bytes a thread
        on_hopper = capability == H100 and ptx in (wide_product, prefill)
        assert ("wgmma.mma_async" if on_hopper else "mma.sync") in ptx
    assert "ld.global.v4" in merge
    check_that_they_fit(kernels, capability, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fp8", "capability"),
    [("gpt-oss", True, A10), ("gemma4", False, A10), ("deepseek", True, H100)],
)
def test_sinks_large_heads_and_fp8_fit_the_card(name, fp8, capability, monkeypatch, tmp_path):
    kernels, backend = compiled_for(capability, monkeypatch), GpuAttention(16)
    case = replace(REAL_SIZES[name], fp8=fp8)

    def attend(cache, queries, batch):
        plan = backend.plan(batch, case.state, case.dtype)
        return backend.attend(cache, queries, draw_sinks(case), plan, case.state)

    cache = backend.cache_shape(99, case.state, case.cache_dtype)
    jax.eval_shape(attend, cache, array(512, case.heads, case.head_size), large_batch())
    assert ["cp.async.c" in each.asm["ptx"] for each in kernels] == [True, True, False]
    check_that_they_fit(kernels, capability, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "capability"), [("llama", A10), ("qwen2", H100)])
def test_so_does_the_taller_tile_for_drafts(name, capability, monkeypatch, tmp_path):
    kernels, backend, case = (
        compiled_for(capability, monkeypatch),
        GpuAttention(16),
        REAL_SIZES[name],
    )

    def attend(cache, queries, batch):
        plan = backend.plan(batch, case.state, case.dtype)
        return backend.attend(cache, queries, None, plan, case.state)

    batch = ragged_batch([range(5)], tokens=16, rows=4)
    batch = batch._replace(page_table=array(4, 512, dtype="int32"), draft_count=1)
    cache = backend.cache_shape(99, case.state, case.cache_dtype)
    jax.eval_shape(attend, cache, array(16, case.heads, case.head_size), batch)
    assert "cp.async.cg" in kernels[0].asm["ptx"]
    check_that_they_fit(kernels, capability, tmp_path)


def check_that_they_fit(kernels, capability, tmp_path):
    for kernel in kernels:
        version = float(re.search(r"\.version (\S+)", kernel.asm["ptx"])[1])
        assert version <= 9.0  # the newest PTX that driver 580 assembles
        assert kernel.metadata.shared <= SHARED_MEMORY[capability]
        (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        spilled = re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))
        assert int(spilled[1]) == 0


@triton.jit
def copy(source, out, size: tl.constexpr):
    tl.store(out + tl.arange(0, size), tl.load(source + tl.arange(0, size)))


def run_copy(x, size, interpret):
    options = {"grid": 1, "warps": 1, "stages": 1, "interpret": interpret}
    return launch.launch(copy, [x], [jax.typeof(x)], **options, size=size)[0]


def test_kept_ptx_is_reused_for_its_own_kernel_alone_and_mended_if_broken(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    dtypes = ("source", "float32"), ("out", "float32")
    wanted = launch.Specialization(copy, dtypes, (("size", 32),), 1, 1)
    load = launch.ptx_for.__wrapped__
    ptx = load(wanted, H100)
    (path,) = tmp_path.glob("tokenloom/ptx/*")
    whole = path.read_bytes()
    for broken in b"", whole[:-20], whole[:99] + bytes(9) + whole[108:]:
        path.write_bytes(broken)
        assert (load(wanted, H100), path.read_bytes()) == (ptx, whole)

    monkeypatch.setattr(launch, "compile_kernel", lambda *_: 1 / 0)
    assert load(wanted, H100) == ptx
    for other in (
        (wanted, A10),
        (wanted._replace(constants=(("size", 64),)), H100),
        (wanted._replace(dtypes=(dtypes[0], ("out", "bfloat16"))), H100),
        (wanted._replace(warps=2), H100),
    ):
        with pytest.raises(ZeroDivisionError):
            load(*other)


def test_a_compile_error_is_reported_by_its_reason():
    with pytest.raises(triton.CompilationError) as raised:
        jax.eval_shape(lambda x: run_copy(x, 24, False), array(24))
    assert "power of 2" in describe_failure("it failed", raised.value)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the interpreter runs on a CPU")
def test_the_interpreter_refuses_to_reach_outside_an_array():
    x = jnp.arange(16.0)
    with pytest.raises(Exception, match="copy reaches outside its arrays"):
        run_copy(x, 32, True).block_until_ready()
    np.testing.assert_array_equal(run_copy(x, 16, True), x)
    np.testing.assert_array_equal(run_copy(x, 8, True), [*range(8), *[np.nan] * 8])
