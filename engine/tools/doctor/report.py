"""Runs every check, and writes a report that can be pasted into a bug ticket."""

import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable

import jax

from ...distributed import gpu_pool
from ...distributed.compilations import persist_compilations
from ...distributed.devices import find_devices, usable_memory
from ...kernels.cpu import build
from ...runner.memory import gigabytes
from . import invariance, kernels, sampler, sharding, speed
from .finding import FAILED, describe_error

_PACKAGES = r"tokenloom|jax.*|libtpu|triton|flax|transformers|xgrammar|orbax-checkpoint"
_VARIABLES = (
    "JAX_PLATFORMS",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    *gpu_pool.VARIABLES,
)


def examine(write: Callable[[str], None], bench: speed.Sampling | None = None) -> int:
    """Write the report, which has no host name, path or secret. Returns how many parts failed.

    With `bench`, the sampling options to time, the engine's speed follows the checks.
    """
    devices = find_devices()
    persist_compilations()
    found = {f"{d.name} {d.version}" for d in importlib.metadata.distributions()}
    write(f"system    {platform.platform()}, Python {platform.python_version()}")
    write(f"packages  {', '.join(sorted(p for p in found if re.match(f'({_PACKAGES}) ', p)))}")
    write(f"devices   {len(devices)} x {devices[0].device_kind}")
    if (hosts := jax.process_count()) > 1:
        write(f"hosts     {hosts}, of which this report covers only number {jax.process_index()}")
    write(f"memory    {gigabytes(usable_memory(devices))} of each, for a model and its cache")
    if devices[0].platform == "cpu":
        write(f"kernels   {build.describe()}")
    for name in filter(os.environ.get, _VARIABLES):
        write(f"variable  {name}={os.environ[name]}")
    failed = 0
    parts = kernels, sampler, sharding, invariance
    for name, check in (check for part in parts for check in part.checks()):
        started = time.monotonic()
        try:
            finding = check()
            passed = finding.passed
            detail = f"{finding.measure} {finding.value:.2g}, limit {finding.limit:g}"
        except Exception as error:  # one broken check must not hide the others
            passed, detail = False, describe_error(error)
        failed += not passed
        seconds = time.monotonic() - started
        write(f"{'ok' if passed else FAILED:10}{name}: {detail} ({seconds:.0f} s)")
    for label, text in speed.lines(devices, bench) if bench else ():
        failed += label == FAILED
        write(f"{label:10}{text}")
    return failed
