"""A whole engine that takes CPU devices for a TPU's, with its kernels interpreted."""

import functools
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import families
from tests.conftest import SMALL
from tests.engine.helpers import assert_nothing_is_held, greedy, random_prompts
from tests.engine.invariance_checks import differing_cuts
from tests.reference import Reference
from tokenloom.engine import LLM
from tokenloom.engine.attention import tpu
from tokenloom.engine.attention.self_test import Case
from tokenloom.engine.attention.tpu import TpuAttention
from tokenloom.engine.config import BatchSize
from tokenloom.engine.kernels.tpu import attention
from tokenloom.engine.runner import layout_planner, memory, startup
from tokenloom.engine.runner.backends import backend_selector, tpu_self_test
from tokenloom.engine.tools.doctor.invariance import count_differences

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreter")]

POISON = 350


@pytest.fixture(scope="module")
def model(piece_model, tmp_path_factory):
    """Its layers have soft caps, and one a window. The token `POISON` embeds as NaN."""
    folder = tmp_path_factory.mktemp("model")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    families.save(folder, "gemma2", piece_model, tie_word_embeddings=False, **heads)
    for file in folder.glob("*.safetensors"):
        if "model.embed_tokens.weight" in (tensors := load_file(file)):
            tensors["model.embed_tokens.weight"][POISON] = np.nan
            save_file(tensors, file)
    return folder


@contextmanager
def on_a_tpu(model, **flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            startup, "plan_layout", functools.partial(layout_planner.plan_layout, platform="tpu")
        )
        patch.setattr(memory, "_buckets", lambda first, limit: (limit,))
        # The self-tests' long rows would take minutes here.
        patch.setattr(tpu_self_test, "option_checks", lambda *_: ())
        patch.setattr(backend_selector, "error_in_tolerances", lambda *_: 0)
        settings = SMALL | {"block_size": 8, "max_model_len": 64, "attention_backend": "tpu"}
        with LLM(model, **settings, **flags) as llm:
            try:
                yield llm
            finally:  # the interpreter's state is global, so its last step must end first
                assert_nothing_is_held(llm)
                jax.block_until_ready(llm._client.core.runner.executor.hidden)


@pytest.fixture(scope="module")
def llm(model, interpreter):
    with on_a_tpu(model) as llm:
        assert llm._engine.layout.backend == TpuAttention(8)
        yield llm


def test_an_option_that_fails_only_in_a_served_step_does_not_cost_the_attention_kernel(
    model, monkeypatch, caplog
):
    monkeypatch.setattr(tpu, "write_runs", lambda *_: 1 / 0)
    with on_a_tpu(model) as llm:
        backend = llm._engine.layout.backend
        (result,) = llm.generate(random_prompts(0, [13]), greedy(2))
    assert backend == TpuAttention(8, **dict.fromkeys(backend_selector.TPU_OPTIONS, False))
    assert "Falling back to the attention kernel alone" in caplog.text
    assert len(result.choices[0].token_ids) == 2
    Reference(model).check_greedy(result)


def test_a_flag_keeps_its_option_from_being_tried(model, monkeypatch, caplog):
    monkeypatch.setattr(tpu, "write_runs", lambda *_: 1 / 0)
    with on_a_tpu(model, tpu_write_kernel=False) as llm:
        assert llm._engine.layout.backend == TpuAttention(8, write_kernel=False)
    assert "FAILED" not in caplog.text


def test_chunked_prompts_and_decodes_match_transformers(llm, model):
    reference = Reference(model)
    for result in llm.generate(random_prompts(0, [1, 13, 45]), greedy(4)):
        assert len(result.choices[0].token_ids) == 4
        reference.check_greedy(result)


def test_a_nan_fails_its_request_and_spares_the_pages_that_others_share(llm, model):
    """The first request writes the shared pages and its NaN in one chunk, which the others join."""
    (shared,) = random_prompts(1, [16])
    poisoned = [*shared, POISON, *range(7, 14)]
    failed, healthy, heir = llm.generate([[*poisoned, 5], [*shared, 8], [*poisoned, 6]], greedy(2))
    assert (healthy.cached_tokens, heir.cached_tokens) == (16, 24)
    assert len(healthy.choices[0].token_ids) == 2
    Reference(model).check_greedy(healthy)
    for result in failed, heir:
        assert "non-finite" in result.choices[0].error


def test_batch_invariant(model, monkeypatch):
    monkeypatch.setattr(memory, "ACCELERATOR_INVARIANT_BATCH", BatchSize(32, 4))
    with on_a_tpu(model, batch_invariant=True) as llm:
        assert llm._engine.layout.backend == TpuAttention(8, batch_invariant=True)
        assert count_differences(llm, [1, 41], new_tokens=3) == 0
        Reference(model).check_greedy(*llm.generate(random_prompts(0, [13]), greedy(2)))


def test_batch_invariant_blocks_of_keys_do_not_move_with_the_window(monkeypatch):
    monkeypatch.setattr(attention, "MAX_KEYS", 128)
    case = Case(4, 2, 64, "float32", window=150, sinks=True)
    assert differing_cuts(TpuAttention(16, batch_invariant=True), case, 330) == 0
    assert differing_cuts(TpuAttention(16), case, 330) > 0
