"""Compiles the kernels on first use, keeps the library in the user's cache, and loads it.

Building here, and not at install, keeps the wheel pure. It also fits the library to this processor
and to the installed jaxlib's headers, and costs an accelerator's host nothing.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib.version

from ...distributed.compilations import cache_folder
from ...distributed.devices import usable_cores
from ...errors import StartupError

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
FLAGS = (
    *("-std=c++17", "-O3", "-DNDEBUG", "-fno-math-errno", "-Wfatal-errors"),
    *("-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
    "-ffp-contract=off",  # fuse a multiply and an add only where the source calls `fma`
    "-fno-schedule-insns",  # on Arm, GCC's early scheduling spills a tile's accumulators
    "-fwrapv",  # integer sums may wrap on their way to a result that fits
)
MAX_THREADS = 1024


class BuildError(Exception):
    pass


def find_compiler() -> list[str] | None:
    """The command in `CXX`, or else the first of the usual ones that is on the PATH."""
    named = shlex.split(os.environ.get("CXX", ""))
    commands = [named] if named else [["c++"], ["g++"], ["clang++"]]
    return next((command for command in commands if shutil.which(command[0])), None)


def thread_count() -> int:
    if not (given := os.environ.get("TOKENLOOM_CPU_THREADS")):
        return usable_cores()
    if not given.isdecimal() or not 1 <= int(given) <= MAX_THREADS:
        raise StartupError(f"TOKENLOOM_CPU_THREADS must be 1 to {MAX_THREADS:,}, got {given!r}")
    return int(given)


def build(command: list[str], library: Path) -> None:
    """`command` is a compiler, `FLAGS`, and the flags that choose its target."""
    source = SOURCES / "bindings.cc"
    _run([*command, "-isystem", jax.ffi.include_dir(), str(source), "-o", str(library)])


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", input="")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"it exited with {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed: {cause.removeprefix(f'{SOURCES}/')}")
    return done.stdout


def _library_name(command: list[str]) -> str:
    """Name the library by a hash of everything that decides its contents.

    The compiler's predefined macros give its version and the processor's features, so machines
    that share a cache folder never load each other's library by mistake.
    """
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c++", "-"]).splitlines())
    files = sorted(file for file in SOURCES.rglob("*") if file.suffix in (".h", ".cc"))
    inputs = command, macros, jaxlib.version.__version__, [file.read_bytes() for file in files]
    return _digest(repr(inputs).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _file_name(name: str, library: Path) -> str:
    """A kept library's name ends in a hash of its bytes, since loading a cut one would crash."""
    return f"{name}-{_digest(library.read_bytes())}.so"


def _open_or_build(command: list[str], name: str, folder: Path | None) -> ctypes.CDLL:
    for kept in folder.glob(f"{name}-*.so") if folder else ():
        with contextlib.suppress(OSError):  # a damaged library is built anew
            if kept.name == _file_name(name, kept):
                return ctypes.CDLL(str(kept))
            kept.unlink()
    logger.info("Compiling the CPU kernels")
    with tempfile.TemporaryDirectory() as scratch:
        build(command, built := Path(scratch) / f"{name}.so")
        if folder:
            kept = folder / _file_name(name, built)
            try:
                # Publish the library by an atomic rename, since other processes may be starting.
                with tempfile.TemporaryDirectory(dir=folder) as staging:
                    Path(shutil.copy(built, staging)).replace(kept)
                return ctypes.CDLL(str(kept))
            except OSError as error:
                logger.warning("The CPU kernels cannot be kept in %s: %s", folder, error)
        return ctypes.CDLL(str(built))


@functools.cache
def load() -> ctypes.CDLL:
    """Load the library, building it if it is not cached. Raises `BuildError` on failure."""
    if (compiler := find_compiler()) is None:
        if named := os.environ.get("CXX"):
            raise BuildError(f"the C++ compiler in CXX, {named!r}, was not found")
        raise BuildError("no C++ compiler was found; install g++ or clang, or name one in CXX")
    target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [*compiler, *FLAGS, target, *shlex.split(os.environ.get("TOKENLOOM_CXXFLAGS", ""))]
    try:
        library = _open_or_build(command, _library_name(command), cache_folder("kernels"))
    except OSError as error:
        raise BuildError(str(error)) from None
    library.tokenloom_instruction_set.restype = ctypes.c_char_p
    library.tokenloom_set_threads(thread_count())
    return library


@functools.cache
def why_unavailable() -> str | None:
    """Builds and loads the kernels, and gives the reason if that fails."""
    try:
        load()
    except BuildError as error:
        return str(error)
    return None


@functools.cache
def ffi_target(kernel: str) -> str:
    """Registers a kernel that `ffi.h` exports with XLA, and returns its name there."""
    name = f"tokenloom_{kernel}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(load()[name]), platform="cpu")
    return name


def describe() -> str:
    if reason := why_unavailable():
        return f"none, as {reason}"
    return f"{load().tokenloom_instruction_set().decode()} on {thread_count()} threads"
