import gc
import os
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from tests import tiny
from tests.reference import Reference

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Small, so that short prompts span pages and chunks. Shared, so that programs compile once.
SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "block_size": 4}
SMALL |= {"tensor_parallel_size": 1}

UNOPTIMISED = "jax_disable_most_optimizations"
# XLA's older code generator for a CPU compiles in a third of the time. Only jax 0.10 still has it.
HAS_OLD_EMITTERS = version("jaxlib").startswith("0.10.")

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("quick")


def pytest_configure(config):
    # Imports and JAX's caches hold millions of objects, which each full collection would walk.
    gc.set_threshold(50_000)
    # Set before JAX is imported, and inherited by the servers that tests start.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    torch.set_num_threads(1)  # its idle threads spin, on the core of the other worker
    import jax

    from tokenloom.engine.distributed.devices import has_tpu, keep_libtpu_offline

    jax.config.update("jax_num_cpu_devices", 8)  # in this process; a server has one
    # Every program is kept from the first test on, so the sanitizer's runs need compile none.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not has_tpu():
        keep_libtpu_offline()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker, and so do all the files that use the shared server."""
    sharing = {item.path for item in items if "server" in item.fixturenames}
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("server" if item.path in sharing else item.path.stem)
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Real models, tests marked `optimised` and all on an accelerator are compiled as for users.

    The rest skip LLVM's optimiser, and their engines' steps skip XLA's fusion emitters too. Those
    two would take most of the suite's time. Only the tests of live weights compile for updates.
    """
    import jax

    from tokenloom.engine.runner import startup
    from tokenloom.engine.runner.programs.on_mesh import _COMPILER_OPTIONS

    marked = item.get_closest_marker("real_model") or item.get_closest_marker("optimised")
    quick = jax.default_backend() == "cpu" and not marked
    jax.config.update(UNOPTIMISED, quick)
    os.environ[UNOPTIMISED.upper()] = str(int(quick))
    if HAS_OLD_EMITTERS:
        _COMPILER_OPTIONS["cpu"]["xla_cpu_use_fusion_emitters"] = not quick
    with pytest.MonkeyPatch.context() as patch:
        if quick and item.path.parent.name != "live":
            patch.setattr(startup, "precompile_updates", lambda *_: None)
        return (yield)


@pytest.fixture
def one_bucket(monkeypatch):
    """Pads every step to the largest shape, so that an engine compiles in a fifth of the time."""
    from tokenloom.engine.runner import memory

    monkeypatch.setattr(memory, "_buckets", lambda first, limit: (limit,))


@pytest.fixture(scope="session")
def sandboxes():
    from tokenloom.sampling.grammar.sandbox import Sandbox

    started = {}

    def lend(pieces):
        sandbox = started.setdefault(tuple(pieces), Sandbox(pieces))
        return SimpleNamespace(fork=sandbox.fork, close=lambda: None)

    yield lend
    for sandbox in started.values():
        sandbox.close()


@pytest.fixture
def shared_sandbox(sandboxes, monkeypatch):
    """Engines with one vocabulary share the process that checks grammars, as it starts slowly."""
    from tokenloom.sampling.grammar import compiler

    monkeypatch.setattr(compiler, "Sandbox", sandboxes)


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return tiny.byte_level(tmp_path_factory.mktemp("byte_level"))


@pytest.fixture(scope="session")
def piece_model(tmp_path_factory):
    return tiny.sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def byte_reference(byte_model):
    return Reference(byte_model)


@pytest.fixture(scope="session")
def piece_reference(piece_model):
    return Reference(piece_model)


@pytest.fixture(scope="session")
def real_reference():
    return Reference(REAL_MODEL)
