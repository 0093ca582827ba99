"""A kernel that fails, wherever it does so, costs one loud error and not the start."""

import json
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.buffer_callback import buffer_callback

from tests.conftest import SMALL
from tests.engine.helpers import greedy, random_prompts
from tests.reference import Reference
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.attention.gpu import GpuAttention
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.distributed.multihost import Hosts
from tokenloom.engine.kernels import gpu as gpu_kernels
from tokenloom.engine.llm import layout_of
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.runner import memory, startup
from tokenloom.engine.runner.backends import backend_selector, fallback
from tokenloom.engine.tools.doctor import kernels as doctor
from tokenloom.engine.tools.doctor import report
from tokenloom.engine.tools.doctor.sharding import MODELS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the faults are made on a CPU"),
]
SETTINGS = SMALL | {"attention_backend": "gpu", "kv_cache_tokens": 256}
TOKENS = SMALL["max_num_batched_tokens"]


def fail(*_):
    raise ArithmeticError("on purpose")


def fail_in_the_compiler(x):
    return jax.ffi.ffi_call("no_such_kernel", jax.typeof(x))(x)


def fail_when_run(x):
    return buffer_callback(fail, jax.typeof(x))(x)


def overflow_the_chip(_):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.")


def overflow_the_device(x):
    return x + buffer_callback(fail, jax.ShapeDtypeStruct((2**24, 2**24), "float32"))(x)[0, 0]


def break_attention(monkeypatch, fault, when=lambda tokens: tokens == TOKENS):
    def merge(self, *arguments, right=GpuAttention._merge):
        out = right(self, *arguments)
        return fault(out) if when(len(out)) else out

    monkeypatch.setattr(GpuAttention, "_merge", merge)


def make_unimportable(monkeypatch, name):
    monkeypatch.setitem(sys.modules, f"tokenloom.engine.{name}", None)
    monkeypatch.delattr(gpu_kernels, name.rpartition(".")[2], raising=False)


@pytest.fixture(autouse=True)
def _forget_failed_programs(one_bucket):
    yield
    jax.jit(lambda: buffer_callback(lambda *_: None, jnp.zeros(1))())()  # or JAX raises at its exit


@pytest.fixture
def past_the_self_test(monkeypatch):
    monkeypatch.setattr(backend_selector, "_run_self_test", lambda *_: None)


@pytest.fixture
def as_on_a_tpu(monkeypatch):
    def named(name, page_size, platform, real=backend_selector.backend_named):
        return real(name, page_size, "tpu" if name == "tpu" else platform)

    monkeypatch.setattr(backend_selector, "backend_named", named)


def errors(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.ERROR]


def check_that_xla_serves(model, caplog, reason, fallbacks=1, **settings):
    with LLM(model, **SETTINGS | settings) as llm:
        assert (layout_of(llm).backend.name, layout_of(llm).numerics.expert_kernel) == (
            "xla",
            False,
        )
        Reference(model).check_greedy(llm.generate(random_prompts(0, [40]), greedy(6))[0])
    assert len(errors(caplog)) == fallbacks
    for message in errors(caplog):
        assert message.startswith("A KERNEL FAILED") and reason in message


def test_attention_that_cannot_be_imported(byte_model, monkeypatch, caplog):
    make_unimportable(monkeypatch, "kernels.gpu.launch")
    check_that_xla_serves(byte_model, caplog, "attention cannot be imported")


def test_experts_that_cannot_be_imported(family_model, monkeypatch, caplog):
    monkeypatch.setattr(backend_selector, "error_in_tolerances", lambda *_: 0)  # attention's
    make_unimportable(monkeypatch, "kernels.gpu.grouped_matmul")
    check_that_xla_serves(family_model("qwen3_moe"), caplog, "experts' product cannot be imported")


def test_a_tpu_backend_that_cannot_be_imported(byte_model, as_on_a_tpu, monkeypatch, caplog):
    make_unimportable(monkeypatch, "attention.tpu")
    check_that_xla_serves(byte_model, caplog, "cannot be imported", attention_backend="tpu")


def test_a_tpu_kernel_that_cannot_be_lowered(byte_model, as_on_a_tpu, past_the_self_test, caplog):
    # It is tried again without its options.
    check_that_xla_serves(byte_model, caplog, "does not compile", 2, attention_backend="tpu")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (fail, "does not compile (on purpose)"),
        (fail_in_the_compiler, "no_such_kernel"),
        (overflow_the_chip, "vmem"),
        (fail_when_run, f"a step of {TOKENS} tokens does not run"),
    ],
    ids=["trace", "compile", "tiles-too-large", "run"],
)
def test_attention_that_fails_at_only_the_last_bucket(
    fault, reason, byte_model, past_the_self_test, monkeypatch, caplog
):
    monkeypatch.setattr(memory, "_buckets", lambda _, limit: (limit // 2, limit))
    break_attention(monkeypatch, fault)
    check_that_xla_serves(byte_model, caplog, reason)


def test_experts_that_fail_at_a_served_shape(family_model, past_the_self_test, monkeypatch, caplog):
    monkeypatch.setattr("tokenloom.engine.kernels.gpu.grouped_matmul.assign_tiles", fail)
    check_that_xla_serves(family_model("qwen3_moe"), caplog, "does not compile (on purpose)")


def test_the_cache_is_sized_again_for_the_xla_backend(past_the_self_test, monkeypatch):
    def pages(backend):
        architecture = json.dumps(MODELS["dense"][0] | {"head_dim": 48})  # the kernels pad it to 64
        settings = {"max_model_len": 2**15, "max_num_seqs": 16, "attention_backend": backend}
        with LLM("tiny", architecture=architecture, load_format="dummy", **SMALL | settings) as llm:
            return layout_of(llm).limits.pool_sizes[0]

    def compile_ahead(layout, *others, real=startup.compile_ahead):
        planned.append(layout.limits.pool_sizes[0])
        real(layout, *others)

    planned = []
    monkeypatch.setattr(startup, "usable_memory", lambda *_: 2**30)
    monkeypatch.setattr(startup, "compile_ahead", compile_ahead)
    break_attention(monkeypatch, fail)
    assert pages("gpu") == pages("xla") == pytest.approx(planned[0] * 64 / 48, rel=0.01)


@pytest.mark.parametrize("in_the_self_test", [True, False])
def test_a_full_device_is_not_blamed_on_a_kernel(
    in_the_self_test, byte_model, request, monkeypatch, caplog
):
    if not in_the_self_test:
        request.getfixturevalue("past_the_self_test")
    break_attention(monkeypatch, overflow_the_device, when=lambda _: True)
    with pytest.raises(StartupError, match="not enough memory"):
        LLM(byte_model, **SETTINGS)
    assert not errors(caplog)


def test_an_error_outside_the_kernels_is_raised(
    byte_model, past_the_self_test, monkeypatch, caplog
):
    monkeypatch.setattr("tokenloom.engine.runner.programs.forward.rotary_cos_sin", fail)
    with pytest.raises(ArithmeticError, match="on purpose"):
        LLM(byte_model, **SETTINGS)
    assert "A KERNEL FAILED" not in caplog.text


def test_the_doctor_reports_kernels_that_cannot_be_imported(monkeypatch):
    for name in "launch", "grouped_matmul", "quantized_matmul":
        make_unimportable(monkeypatch, f"kernels.gpu.{name}")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for module in report.sampler, report.sharding, report.invariance:
        monkeypatch.setattr(module, "checks", list)
    lines, count = [], len(list(doctor.checks()))
    assert report.examine(lines.append) == count
    assert all("FAILED" in line and "ModuleNotFoundError" in line for line in lines[-count:])


class ThreadHosts(Hosts):
    """Two hosts that vote together, though each runs a model of its own."""

    def __init__(self):
        super().__init__()
        self.votes, self.together = {}, threading.Barrier(2, timeout=120)

    def all_reduce_min(self, value):
        self.votes[threading.get_ident()] = value
        self.together.wait()
        least = min(self.votes.values())
        self.together.wait()
        return least


@pytest.mark.parametrize("fault", [None, fail, fail_when_run], ids=["import", "compile", "run"])
def test_all_hosts_fall_back_when_one_fails(
    fault, byte_model, past_the_self_test, monkeypatch, caplog
):
    def named(name, *others, real=backend_selector.backend_named):
        if this.is_faulty and not fault and name == "gpu":
            raise fallback.KernelError("attention cannot be imported")
        return real(name, *others)

    def start(is_faulty):
        this.is_faulty = is_faulty
        return startup.start_executor(config, Checkpoint(config), hosts).layout

    this, hosts, config = (
        threading.local(),
        ThreadHosts(),
        EngineConfig.from_settings(byte_model, SETTINGS),
    )
    monkeypatch.setattr(backend_selector, "backend_named", named)
    break_attention(monkeypatch, fault, when=lambda _: this.is_faulty)
    with ThreadPoolExecutor(2) as pool:
        assert [layout.backend.name for layout in pool.map(start, [True, False])] == ["xla"] * 2
    assert sorted("another host" in message for message in errors(caplog)) == [False, True]


def test_a_host_that_fails_alone_does_not_wait_for_ever(monkeypatch):
    def give_up(reason):
        reasons.append(reason)
        hosts.together.abort()

    monkeypatch.setattr(fallback, "STUCK_SECONDS", 0)
    hosts, reasons = ThreadHosts(), []
    hosts.on_host_lost = give_up
    with pytest.raises(threading.BrokenBarrierError):
        fallback.on_all_hosts(hosts, fail, "it does not run", has_collectives=True)
    assert "(on purpose)" in reasons[0] and "--attention-backend xla" in reasons[0]
