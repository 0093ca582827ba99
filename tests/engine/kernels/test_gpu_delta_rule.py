"""Triton compiles the delta rule's kernels for real cards, at Qwen3.5's shapes."""

import jax
import pytest

pytest.importorskip("triton")

from tests.engine.kernels.test_gpu_launch import A10, H100, SHARED_MEMORY
from tokenloom.engine.attention.delta_rule import self_test
from tokenloom.engine.attention.delta_rule.backend import DeltaShape
from tokenloom.engine.attention.delta_rule.gpu import GpuDeltaRule
from tokenloom.engine.kernels.gpu import launch


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "drafts"), [(A10, False), (H100, True)])
def test_the_kernels_fit_the_card_and_the_program_has_no_loop(capability, drafts, monkeypatch):
    kernels = {}

    def ptx_for(wanted, _, real=launch.ptx_for):
        kernels[wanted.kernel.__name__] = ptx = real(wanted, capability)
        return ptx

    monkeypatch.setattr(launch, "ptx_for", ptx_for)
    rule = GpuDeltaRule(DeltaShape(16, 32, 128, 128, 4), "bfloat16")
    qkvz, ba, weights = self_test.draw_problem(rule.shape, 1, self_test.TOKENS)
    pool = tuple(
        jax.ShapeDtypeStruct((99, *shape), dtype) for shape, dtype in rule.shape.state.arrays
    )
    step = self_test.jitted.__wrapped__(rule, 1e-6)
    traced = step.trace(qkvz[0], ba[0], weights, self_test.make_metadata([], drafts), pool)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" not in text
    assert text.count("__gpu$xla.gpu.ptx") == len(kernels) == 4
    assert max(ptx.shared_bytes for ptx in kernels.values()) <= SHARED_MEMORY[capability]
    for name in "solve_chunks", "prefill_rows":
        assert ("wgmma.mma_async" if capability == H100 else "mma.sync") in kernels[name].text
