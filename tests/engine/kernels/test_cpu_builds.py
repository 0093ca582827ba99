"""The kernels' build for each instruction set, and what happens where they cannot be built."""

import functools
import logging
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.conftest import SMALL
from tests.disks import small_disk
from tests.engine.helpers import greedy, needs_cpu_kernels, random_prompts
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.distributed import devices
from tokenloom.engine.kernels.cpu import build
from tokenloom.engine.runner.backends import backend_selector

HERE = Path(__file__).parent
pytestmark = needs_cpu_kernels
needs_gcc_on_x86 = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
    reason="needs g++ on x86-64 Linux",
)


def processor_has(*features):
    return set(features) <= set(Path("/proc/cpuinfo").read_text().split())


def flags_for(target):
    """A processor without AVX-512 runs that code through SIMDe's model of its instructions."""
    if not processor_has("avx2", "fma", "f16c"):
        pytest.skip("needs AVX2")
    vnni = target.endswith("VNNI")
    if target == "AVX2":
        return "-march=haswell"
    if processor_has("avx512bw", *["avx512_vnni"] * vnni):
        return "-march=cascadelake" if vnni else "-march=skylake-avx512"
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("needs AVX-512, or SIMDe's headers")
    return f"-march=haswell -include {HERE / 'emulate_avx512.h'}" + " -DEMULATE_VNNI" * vnni


@pytest.mark.slow
@needs_gcc_on_x86
@pytest.mark.parametrize("target", ["AVX2", "AVX-512 VNNI", "AVX-512"])
def test_the_kernels_pass_under_the_address_sanitizer(target):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # The sanitizer must be loaded before Python. The compiler runs faster without it.
    environment = os.environ | {
        "CXX": "env -u LD_PRELOAD g++",
        "TOKENLOOM_CXXFLAGS": f"{flags_for(target)} -O1 -fsanitize=address",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        # XLA compiles slowly under the sanitizer, which checks none of the code that it makes. With
        # this process's settings, the run finds the programs that the quick tier kept.
        "JAX_NUM_CPU_DEVICES": str(jax.device_count()),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    script = (
        "import sys, pytest; from tokenloom.engine.kernels.cpu import build; "
        "print(build.describe()); sys.exit(pytest.main(sys.argv[1:]))"
    )
    # Only the integer products differ without VNNI.
    only = ["-k", "test_linear and (int8 or integer)"] if target == "AVX-512" else []
    command = sys.executable, "-c", script, "-qxs", "--noconftest", HERE / "cpu", *only
    run = subprocess.run(command, capture_output=True, text=True, timeout=1200, env=environment)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[:5000]
    assert run.stdout.startswith(f"{target.split()[0]} on ")
    assert "skipped" not in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "target", "instruction"),
    [
        ("x86_64-linux-gnu-g++", "-march=cascadelake", "vpdpbusd"),
        ("aarch64-linux-gnu-g++", "-mcpu=neoverse-n1", "sdot"),
    ],
)
def test_the_kernels_cross_compile(compiler, target, instruction, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    build.build([compiler, *build.FLAGS, target, "-O1", "-S"], tmp_path / "kernels.s")
    assert instruction in (tmp_path / "kernels.s").read_text()


def served_by(model, reference, **settings):
    with LLM(model, **SMALL | settings) as llm:
        reference.check_greedy(llm.generate(random_prompts(0, [40]), greedy())[0])
        used = llm._engine.layout
    assert used.numerics.native == (used.backend.name == "cpu")
    return used.backend.name


def complaints(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def unchecked():
    """The results of the start-up checks are forgotten, before the test and after it."""
    backend_selector.find_cpu_fault.cache_clear()
    yield
    backend_selector.find_cpu_fault.cache_clear()


@pytest.mark.parametrize(("flag", "name"), [("auto", "cpu"), ("cpu", "cpu"), ("xla", "xla")])
def test_the_flag_chooses_the_path(flag, name, byte_model, byte_reference, one_bucket, caplog):
    assert served_by(byte_model, byte_reference, attention_backend=flag) == name
    assert complaints(caplog) == []


@pytest.fixture
def not_yet_loaded(monkeypatch, tmp_path):
    """As in a new process with an empty cache."""
    for name in "load", "why_unavailable":
        monkeypatch.setattr(build, name, functools.cache(getattr(build, name).__wrapped__))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        ("PATH", "", "no C++ compiler was found"),
        ("CXX", "no-such-compiler", "'no-such-compiler', was not found"),
        ("TOKENLOOM_CXXFLAGS", "-U__AVX512BW__ -U__AVX2__ -U__aarch64__", "none of AVX-512, AVX2"),
    ],
)
def test_where_they_cannot_be_built_one_line_says_why_and_xla_serves(
    variable,
    value,
    named,
    byte_model,
    byte_reference,
    one_bucket,
    not_yet_loaded,
    monkeypatch,
    caplog,
):
    monkeypatch.setenv(variable, value)
    assert served_by(byte_model, byte_reference, dtype="auto") == "xla"
    (line,) = complaints(caplog)
    assert named in line
    assert "\n" not in line
    assert named in build.describe()


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Each build copies the library that is loaded already."""
    built, library = [], build.load()._name
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TOKENLOOM_CPU_THREADS", "1")
    monkeypatch.setattr(build, "build", lambda _, file: built.append(shutil.copy(library, file)))
    return built


def test_a_library_is_built_once_for_each_set_of_flags(builds, monkeypatch, tmp_path):
    for flags in "", "-DOTHER", "":
        monkeypatch.setenv("TOKENLOOM_CXXFLAGS", flags)
        build.load.__wrapped__()
    assert len(builds) == len(list((tmp_path / "tokenloom/kernels").iterdir())) == 2


@pytest.mark.parametrize("fault", ["empty", "cut short", "zeroed", "unwritable"])
def test_the_kernels_load_despite_a_bad_cache(fault, builds, monkeypatch, tmp_path, caplog):
    """The damaged library is a copy, since the loader would not open a loaded one's path again."""
    good = Path(build.load.__wrapped__()._name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "copy"))
    (file := tmp_path / "copy/tokenloom/kernels" / good.name).parent.mkdir(parents=True)
    whole = good.read_bytes()
    if fault == "unwritable":
        file.mkdir()
    else:
        start = whole[: 0 if fault == "empty" else 8192]
        file.write_bytes(start.ljust(len(whole), b"\0") if fault == "zeroed" else start)
    assert build.load.__wrapped__().tokenloom_instruction_set()
    assert len(builds) == 2
    assert list(file.parent.iterdir()) == [file]
    assert fault == "unwritable" or file.read_bytes() == whole
    assert len(complaints(caplog)) == (fault == "unwritable")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_the_kernels_load_from_a_read_only_disk_and_beside_a_full_one(fault, tmp_path):
    script = """
import shutil, sys
from tokenloom.engine.kernels.cpu import build
build.build = lambda _, file: print("built", shutil.copy(sys.argv[1], file))
build.load()
"""
    kept = Path(build.load()._name)
    with small_disk(tmp_path, 2**24 if fault == "read-only" else 8192) as disk:
        (folder := disk.seen / "tokenloom/kernels").mkdir(parents=True)
        if fault == "read-only":
            shutil.copy(kept, folder)
            disk.make_read_only()
        run = disk.python("-c", script, kept, XDG_CACHE_HOME=tmp_path)
        assert (run.returncode, "built" in run.stdout) == (0, fault == "full"), run.stderr
        assert len(run.stderr.splitlines()) == (fault == "full")
        assert os.listdir(folder) == [kept.name] * (fault == "read-only")


@pytest.mark.parametrize("threads", ["0", "two", "-1", "99999"])
def test_a_bad_number_of_threads_is_refused(
    threads, byte_model, builds, not_yet_loaded, monkeypatch
):
    monkeypatch.setenv("TOKENLOOM_CPU_THREADS", threads)
    with pytest.raises(StartupError, match="TOKENLOOM_CPU_THREADS"):
        LLM(byte_model, **SMALL)


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({"cpu.max": "max 100000"}, set()),
        ({"cpu.max": "250000 100000"}, {3}),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, {2}),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, {1}),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, set()),
    ],
)
def test_a_containers_quota_bounds_the_threads(files, quotas, tmp_path):
    for name, text in (files | {"membership": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert set(devices._cpu_quotas(tmp_path, tmp_path / "membership")) == quotas


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("attend", "attention differs"),
        ("linear", "a layer differs"),
        ("split_heads", "a layer differs"),
        ("score", "the sampler differs"),
        ("best", "the sampler does not compile"),
    ],
)
def test_a_faulty_kernel_is_reported_and_not_used(
    kernel, named, byte_model, byte_reference, one_bucket, unchecked, monkeypatch, caplog
):
    def faulty(target, *shapes, right=jax.ffi.ffi_call, **settings):
        if target == "tokenloom_best" and kernel == "best":
            raise build.BuildError("c++ failed")

        def call(*arguments, **options):
            first, *rest = right(target, *shapes, **settings)(*arguments, **options)
            return first * 1.05, *rest

        return call if target == f"tokenloom_{kernel}" else right(target, *shapes, **settings)

    monkeypatch.setattr(jax.ffi, "ffi_call", faulty)
    jax.clear_caches()
    try:
        assert served_by(byte_model, byte_reference) == "xla"
    finally:
        jax.clear_caches()
    (line,) = complaints(caplog)
    assert named in line
