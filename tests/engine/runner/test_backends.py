import json
import logging
import shutil
from functools import partial

import pytest

from tests.conftest import SMALL
from tests.device.test_attention import PLATFORM, needs_triton
from tests.engine.helpers import greedy, random_prompts
from tests.reference import Reference
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.attention.gpu import NARROW, GpuAttention
from tokenloom.engine.kernels.gpu import attention as gpu_kernels
from tokenloom.engine.kernels.gpu import grouped_matmul
from tokenloom.engine.runner.backends import backend_selector


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_the_engine_with_the_gpu_kernels_matches_transformers(
    family, family_model, one_bucket, monkeypatch
):
    # These contexts fill no more thread blocks than this, and interpreting idle ones takes long.
    smaller = partial(GpuAttention, narrow=NARROW._replace(blocks=64))
    monkeypatch.setattr(backend_selector, "GpuAttention", smaller)
    model = family_model(family)
    with LLM(model, **SMALL, attention_backend="gpu", kv_cache_tokens=256) as llm:
        used = llm._engine.layout
        assert (used.backend.name, used.numerics.expert_kernel) == ("gpu", family == "qwen3_moe")
        for result in llm.generate(random_prompts(0, [1, 30, 100]), greedy(6)):
            Reference(model).check_greedy(result)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    ("wrong", "named"),
    [(lambda q, k, window: k < q + 2, "differs"), (lambda *_: 1 / 0, "does not compile")],
)
def test_a_faulty_kernel_is_reported_and_not_used(
    wrong, named, byte_model, byte_reference, monkeypatch, caplog, one_bucket
):
    monkeypatch.setattr(gpu_kernels, "is_visible", wrong)
    with LLM(byte_model, **SMALL, attention_backend="gpu") as llm:
        byte_reference.check_greedy(llm.generate(random_prompts(0, [40]), greedy())[0])
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert named in record.message


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("tokens", [range(65), range(257, 9999)], ids=["few", "many"])
def test_a_fault_in_only_the_smallest_or_largest_steps_is_found_at_start_up(
    tokens, byte_model, monkeypatch, caplog, one_bucket
):
    def merge(self, lines, *others, right=GpuAttention._merge):
        return right(self, lines, *others) + (lines.shape[1] in tokens)

    monkeypatch.setattr(GpuAttention, "_merge", merge)
    LLM(byte_model, **SMALL, attention_backend="gpu", kv_cache_tokens=256).close()
    assert "attention differs" in caplog.text


@pytest.mark.slow
@needs_triton
def test_a_fault_in_merging_splits_is_found_at_start_up_where_every_layer_has_a_window(
    family_model, tmp_path, monkeypatch, caplog, one_bucket
):
    def merge(self, lines, *others, right=GpuAttention._merge):
        first_split_only = lines.at[2].min(1)
        return right(self, first_split_only if lines.shape[1] <= 64 else lines, *others)

    config = shutil.copytree(family_model("mistral"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": 4096}))
    monkeypatch.setattr(GpuAttention, "_merge", merge)
    LLM(str(config.parent), **SMALL, attention_backend="gpu", kv_cache_tokens=256).close()
    assert "attention differs" in caplog.text


@pytest.mark.slow
@needs_triton
def test_a_faulty_kernel_for_experts_is_reported_and_not_used(
    family_model, monkeypatch, caplog, one_bucket
):
    right, model = grouped_matmul.ragged_dot, family_model("qwen3_moe")
    monkeypatch.setattr(
        grouped_matmul,
        "ragged_dot",
        lambda x, w, *args, **options: right(x, w[::-1], *args, **options),
    )
    with LLM(model, **SMALL, attention_backend="gpu", kv_cache_tokens=256) as llm:
        Reference(model).check_greedy(llm.generate(random_prompts(0, [40]), greedy(6))[0])
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "the experts' product differs" in record.message


def test_a_kernel_of_another_platform_is_refused(byte_model):
    with pytest.raises(StartupError, match="--attention-backend"):
        LLM(byte_model, attention_backend="gpu" if PLATFORM == "tpu" else "tpu")
