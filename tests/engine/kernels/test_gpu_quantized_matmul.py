"""Triton compiles the product with quantized weights for an H100. tests/device runs it."""

import re
import subprocess

import jax
import pytest

triton = pytest.importorskip("triton")

from tests.device.test_quantized_products import CASES
from tokenloom.engine.kernels.gpu import launch
from tokenloom.engine.kernels.gpu.quantized_matmul import matmul, pack
from tokenloom.engine.kernels.quantized_check import random_matrix


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows", "inputs", "outputs"),
    [("int4-zeros", 1, 2048, 64), ("fp8-block", 64, 1024, 64), ("mxfp4", 2048, 2880, 128)],
)
def test_weights_are_widened_in_registers_with_no_spill(
    name, rows, inputs, outputs, monkeypatch, tmp_path
):
    kernels = []

    def compile_kernel(wanted, _, real=launch.compile_kernel):
        kernels.append(real(wanted, launch.H100_CAPABILITY))
        return kernels[-1]

    monkeypatch.setattr(launch, "compile_kernel", compile_kernel)
    monkeypatch.setattr(launch, "ptx_for", launch.ptx_for.__wrapped__)
    monkeypatch.setattr(launch, "cache_folder", lambda _: None)
    matrix, _ = random_matrix(CASES[name][0], outputs, inputs)
    x = jax.ShapeDtypeStruct((rows, inputs), "bfloat16")
    jax.eval_shape(lambda x, matrix: matmul(x, pack(matrix), False), x, matrix)

    (kernel,) = kernels
    assert "cp.async.cg" in kernel.asm["ptx"]  # the loads are pipelined, 16 bytes a thread
    # In the loop, tensor cores read one operand from registers, and nothing is stored for them.
    loop = re.search(r"wgmma\.mma_async.*wgmma\.mma_async", kernel.asm["ptx"], re.DOTALL)[0]
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]+\}, \{", loop)
    before = kernel.asm["ptx"].partition("wgmma.mma_async")[0]
    assert not re.search(r"st\.shared|stmatrix|shfl", before + loop)
    (cubin := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    assert "STACK:0 " in subprocess.check_output(command, text=True)
