"""GPU memory, against jaxlib's own reading of the environment and a stand-in CUDA driver."""

import ctypes
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from tokenloom.engine import StartupError
from tokenloom.engine.distributed import cuda, gpu_pool
from tokenloom.engine.distributed.devices import usable_memory
from tokenloom.engine.kernels.cpu.build import find_compiler

GIB = 2**30
NEW, OLD = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# The signatures are those of cuda.h. Card 0 has 80 GiB, and card 1 has 8; `used` is in GiB.
DRIVER = """
#include <stddef.h>
extern "C" {
int count = 1, used[2], held;
static int started, current = -1;
int cuInit(unsigned flags) { started = count; return count ? flags : 100; }
int cuDeviceGetCount(int *out) { *out = count; return started ? 0 : 3; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal < 2 ? 0 : 101; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
  *context = used + device; held++; return 0;
}
int cuDevicePrimaryCtxRelease_v2(int) { held--; return 0; }
int cuCtxPushCurrent_v2(void *context) { current = (int *)context - used; held++; return 0; }
int cuCtxPopCurrent_v2(void **) { current = -1; held--; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  if (current != 0 && current != 1) return 201;
  *total = size_t(current ? 8 : 80) << 30;
  *free = *total - (size_t(used[current]) << 30) - (400 << 20);
  return 0;
}
}
"""
# JAX starts its plugins as it first looks for devices. The CUDA one reads the options just so.
PLUGIN = """
import json, os
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
def initialize():
    print(json.dumps(generate_pjrt_gpu_plugin_options()), flush=True)
    os._exit(0)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not (compiler := find_compiler()):
        pytest.skip("needs a C++ compiler")
    (source := tmp_path_factory.mktemp("driver") / "driver.cc").write_text(DRIVER)
    subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", f"{source}.so"], check=True)
    return f"{source}.so"


@pytest.fixture(autouse=True)
def machine(library, monkeypatch):
    """Sets how many cards there are, and how many GiB of each are in use."""
    for name in NEW, OLD, "XLA_PYTHON_CLIENT_PREALLOCATE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda, "LIBRARY", library)
    monkeypatch.setattr(gpu_pool, "find_spec", bool)
    driver, platforms = ctypes.CDLL(library), jax.config.jax_platforms

    def set_cards(*used):
        ctypes.c_int.in_dll(driver, "count").value = len(used)
        (ctypes.c_int * 2).in_dll(driver, "used")[:] = (*used, 0, 0)[:2]

    set_cards(0)
    jax.config.update("jax_platforms", None)
    yield set_cards
    jax.config.update("jax_platforms", platforms)
    assert ctypes.c_int.in_dll(driver, "held").value == 0, "a context was left on a card"


def fraction(share=None, devices=None):
    before = dict(os.environ)
    with gpu_pool.sized_pool(share, devices):
        options = generate_pjrt_gpu_plugin_options()
    assert os.environ == before, "a child process would inherit the change"
    assert "memory_fraction_policy" not in options, "the pool would grow"
    return options["memory_fraction"]


def usable(share=None, card=0, shares_process=False, **stats_in_gib):
    stats = {name: int(size * GIB) for name, size in stats_in_gib.items()} or None
    device = SimpleNamespace(platform="gpu", local_hardware_id=card, memory_stats=lambda: stats)
    return pytest.approx(usable_memory([device], share, shares_process) / GIB, abs=0.01)


@pytest.mark.parametrize(("share", "gib"), [(None, 71), (0.5, 39), (1.0, 78.61)])
def test_the_share_is_taken_once_and_covers_what_lies_outside_the_pool(share, gib):
    pool = 80 * fraction(share)
    assert pool == pytest.approx(gib, abs=0.01)
    assert usable(share, bytes_limit=pool, bytes_in_use=0, pool_bytes=0) == gib


def test_a_small_card_keeps_as_many_bytes_outside_the_pool_as_a_large_one():
    jax.config.update("jax_cuda_visible_devices", "1")
    try:
        pool = 8 * fraction()
    finally:
        jax.config.update("jax_cuda_visible_devices", "all")
    assert pool == pytest.approx(0.9 * 8 - 1)
    assert usable(card=1, bytes_limit=pool, bytes_in_use=0, pool_bytes=0) == pool


def test_the_pool_fits_the_tightest_card_in_use_with_room_for_nccl(machine):
    machine(0, 0)
    assert 8 * fraction() == pytest.approx(0.9 * 8 - 2)
    assert 80 * fraction(devices=1) == pytest.approx(71)


def test_what_another_process_holds_is_left_alone(machine):
    machine(36)
    assert 80 * fraction(0.45) == pytest.approx(35)  # as much as if it were alone, as in vLLM
    assert 80 * fraction() == pytest.approx(42.61, abs=0.01)
    machine(79)
    assert usable(bytes_limit=80 * fraction(), bytes_in_use=0, pool_bytes=0) == 0


@pytest.mark.parametrize("variables", [{NEW: "0.95"}, {OLD: ".95"}, {NEW: "0.95", OLD: "0.2"}])
def test_a_users_variable_is_honoured_unless_the_flag_is_given(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert fraction() == 0.95
    assert usable(bytes_limit=76, bytes_in_use=0, pool_bytes=0) == 76
    assert 80 * fraction(0.5) == pytest.approx(39)


@pytest.mark.parametrize("value", ["0.75+", "nan", "0", "90%"])
def test_a_variable_that_jax_cannot_use_is_refused(value, monkeypatch):
    monkeypatch.setenv(OLD, value)
    with pytest.raises(StartupError, match=f"{OLD} must be a fraction"):
        fraction()


@pytest.mark.parametrize(
    ("share", "limit", "gib"),
    [
        (None, 60, 0.9 * (60 - 20)),  # JAX's own 75%, before 0.12.1
        (None, 80, 0.9 * (71 - 20)),  # its pool that grows, whose limit is the whole card
        (0.25, 60, 19),
        (0.25, 80, 19),
        (0.9, 60, 0.9 * (60 - 20)),
        (0.9, 80, 0.9 * (78.61 - 20)),
    ],
)
def test_an_engine_fits_beside_a_trainer_that_opened_the_card(share, limit, gib, machine):
    machine(60)
    assert usable(share, bytes_limit=limit, bytes_in_use=20, pool_bytes=60) == gib


def test_an_llm_leaves_room_for_its_program_unless_it_is_given_a_share(monkeypatch):
    unused = {"shares_process": True, "bytes_in_use": 0, "pool_bytes": 0}
    assert usable(bytes_limit=71, **unused) == 0.9 * 71
    assert usable(0.5, bytes_limit=39, **unused) == 39
    monkeypatch.setenv(OLD, "0.95")
    assert usable(bytes_limit=76, **unused) == 0.9 * 76


def test_a_second_engine_is_told_if_the_first_sized_the_pool(machine, caplog):
    machine(60)
    assert usable(0.3, bytes_limit=60, bytes_in_use=23, pool_bytes=60) == 23
    assert not caplog.text
    machine(23)
    assert usable(0.3, bytes_limit=23, bytes_in_use=22, pool_bytes=23) == 0.9
    assert "call `jax.devices()` before" in caplog.text


def test_other_allocators_are_sized_by_the_card(machine, monkeypatch):
    assert usable() == 71  # `platform` and `vmm` give no stats
    machine(71)  # `cuda_async` has taken its pool, and does not say so
    assert usable(bytes_limit=71, bytes_in_use=0) == 71
    machine(30)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert usable(bytes_limit=71, bytes_in_use=0, pool_bytes=0) == 0.9 * 48.61


@pytest.mark.parametrize("absent", [True, False])
def test_with_no_answer_from_the_driver_a_tenth_of_the_pool_is_left(absent, machine, monkeypatch):
    machine()
    if absent:
        monkeypatch.setattr(cuda, "LIBRARY", "libabsent.so")
    assert fraction() == 0.9
    assert usable(bytes_limit=72, bytes_in_use=0, pool_bytes=0) == 0.9 * 72
    with pytest.raises(StartupError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        usable()


def test_a_process_that_keeps_to_the_cpu_does_not_touch_the_cards(monkeypatch):
    jax.config.update("jax_platforms", "cpu")
    monkeypatch.setattr(gpu_pool, "read_cards", None)
    with gpu_pool.sized_pool(0.5, None):
        assert "memory_fraction" not in generate_pjrt_gpu_plugin_options()


HALF = "--gpu-memory-utilization=0.5"
HOST = "--coordinator-address=127.0.0.1:{port} --num-processes=1 --process-id=0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "gib"),
    [
        (f"serve {{model}} {HOST} {HALF}", 39),
        (f"serve {{model}} {HOST} {HALF} --no-engine-process", 39),
        (f"bench engine {{model}} {HALF}", 39),
        ("doctor", 71),
        ("LLM {model}", 39),
    ],
)
def test_the_pool_is_sized_before_jax_opens_a_card(command, gib, library, byte_model, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/recorder.py").write_text(PLUGIN)
    # A server's engine has a process of its own, so the stand-ins go where every process looks.
    (tmp_path / "sitecustomize.py").write_text(
        f"from tokenloom.engine.distributed import cuda\ncuda.LIBRARY = {library!r}"
    )
    script = """
import sys
if sys.argv[1] == "LLM":
    from tokenloom.engine import LLM
    LLM(sys.argv[2], gpu_memory_utilization=0.5)
from tokenloom.server.cli import main
main()
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = command.format(model=byte_model, port=free.getsockname()[1]).split()
    run = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | {"JAX_PLATFORMS": "", "PYTHONPATH": str(tmp_path)},
    )
    assert run.stdout, run.stderr
    assert 80 * json.loads(run.stdout)["memory_fraction"] == pytest.approx(gib)
