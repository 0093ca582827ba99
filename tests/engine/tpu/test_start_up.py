"""An option of the TPU backend that fails its check is turned off, and nothing else is."""

import json

import jax
import pytest
from jax.sharding import Mesh

from tokenloom.engine.attention import tpu
from tokenloom.engine.attention.self_test import Case
from tokenloom.engine.attention.tpu import TpuAttention
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.distributed.sharding import AXIS
from tokenloom.engine.kernels.tpu import grouped_matmul, jax_attention
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.runner.backends import backend_selector, quantized_self_test, tpu_self_test
from tokenloom.engine.runner.layout_planner import plan_layout
from tokenloom.engine.tools.doctor.sharding import MODELS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("interpreter")]

ARCHITECTURE = MODELS["experts in int8"][0] | {"moe_intermediate_size": 32}
ARCHITECTURE |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def start(monkeypatch):
    """Plans a layout. The checks of attention are cut short, since other tests interpret it."""
    monkeypatch.setattr(backend_selector, "error_in_tolerances", lambda *_: 0)
    monkeypatch.setattr(tpu_self_test, "LONG_ROWS", ((3, 2),))
    config = EngineConfig(
        model="tiny", architecture=json.dumps(ARCHITECTURE), load_format="dummy", max_model_len=256
    )
    mesh = Mesh(jax.devices()[:1], (AXIS,))
    return lambda: plan_layout(config, Checkpoint(config), mesh, 2**32, platform="tpu")


def test_sound_kernels_keep_every_option(start, caplog):
    layout = start()
    assert (layout.backend, layout.numerics.expert_kernel) == (TpuAttention(64), True)
    assert "FAILED" not in caplog.text


def test_blocks_that_do_not_compile_give_way_to_small_ones(start, monkeypatch, caplog):
    monkeypatch.setattr(jax_attention, "tuned_blocks", lambda *_: 1 / 0)
    assert start().backend == TpuAttention(64, tuned_blocks=False)
    assert "Falling back to small blocks" in caplog.text


def test_blocks_that_fail_only_the_models_own_check_do_not_cost_the_kernel(
    start, monkeypatch, caplog
):
    monkeypatch.setattr(tpu_self_test, "option_checks", lambda *_: [])
    monkeypatch.setattr(backend_selector, "error_in_tolerances", lambda it, _: 9 * it.tuned_blocks)
    assert start().backend == TpuAttention(64, False, False, False, False)
    assert "XLA backend" not in caplog.text


def test_a_wrong_quantized_product_gives_way_to_xlas(start, monkeypatch, caplog):
    monkeypatch.setattr(tpu_self_test, "error_in_tolerances", lambda *_: 0)
    monkeypatch.setattr(quantized_self_test, "quantized_products", lambda *_: ["one"])
    monkeypatch.setattr(quantized_self_test, "error_in_tolerances", lambda *_: 2)
    layout = start()
    assert layout.backend == TpuAttention(64, quantized_kernel=False)
    assert not layout.numerics.quantized_kernel
    assert "the quantized product differs" in caplog.text


def test_a_wrong_write_and_a_wrong_product_give_way_to_xlas(start, monkeypatch, caplog):
    def one_short(cache, new, runs, write=tpu.write_runs):
        return write(cache, new, runs._replace(token_count=runs.token_count - 1))

    def wrong_experts(x, weight, sizes, multiply=grouped_matmul.ragged_dot):
        return multiply(x, weight[::-1], sizes)

    monkeypatch.setattr(tpu_self_test, "error_in_tolerances", lambda *_: 0)
    monkeypatch.setattr(tpu, "write_runs", one_short)
    monkeypatch.setattr(grouped_matmul, "ragged_dot", wrong_experts)
    layout = start()
    assert layout.backend == TpuAttention(64, write_kernel=False, expert_tiling=False)
    assert not layout.numerics.expert_kernel
    assert "XLA's scatter" in caplog.text
    assert "XLA's own tiles" in caplog.text


@pytest.mark.parametrize(
    ("page_size", "kv_heads", "fp8"),
    [(12, 3, False), (256, 1, False), (24, 1, True), (64, 3, True)],
)
def test_the_write_kernel_changes_its_tokens_slots_and_no_others(page_size, kv_heads, fp8):
    case = Case(kv_heads, kv_heads, 24, "float32", fp8=fp8)
    assert tpu_self_test.write_error(TpuAttention(page_size), case) == 0
