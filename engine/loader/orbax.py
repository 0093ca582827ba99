"""Writes and reads a converted checkpoint's weights: one Orbax checkpoint for each weight group.

A group is a flat dict of unsharded arrays, so nothing in it depends on a mesh. It is written at
once, and read one large tensor at a time.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..architecture import Architecture
from ..disk import is_disk_full
from ..errors import StartupError, first_line
from ..models.tensors import WeightGroup, specs, weight_groups
from ..specs import Spec
from .manifest import MANIFEST

_FLOATS = ("float32", "float16", "bfloat16")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Each host works alone, so none waits at a barrier for the others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def write_group(folder: Any, group: WeightGroup, tensors: dict[str, np.ndarray]) -> None:
    with _checkpointer() as checkpointer, _reporting_a_full_disk_once():
        checkpointer.save(folder / group.name, tensors)


@contextmanager
def _reporting_a_full_disk_once() -> Iterator[None]:
    """Hide the tracebacks with which a save's threads echo the error that the save raises.

    Orbax logs that error and closes its event loop. Each write that TensorStore still has under
    way then reports the closed loop, even after the save has ended, so then the hook stays.
    """

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and is_disk_full(record.exc_info[1]))

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual_hook(unraisable)

    usual_hook, sys.unraisablehook = sys.unraisablehook, hook
    (orbax_log := logging.getLogger("absl")).addFilter(is_news)
    try:
        yield
    finally:
        orbax_log.removeFilter(is_news)
    sys.unraisablehook = usual_hook


class OrbaxReader:
    """A `Reader` that checks a group's names, shapes and dtypes before it loads any of them.

    Its `arch` is the one given, but untied if the checkpoint has a head of its own.
    """

    def __init__(self, folder: Any, arch: Architecture, int8: bool) -> None:
        """`folder` is an `epath.Path`, so it may be in a bucket."""
        self._folder, self.arch, self._int8 = folder, arch, int8
        self._checked: dict[WeightGroup, set[str]] = {}  # the dtypes of each group's matrices
        ends = folder / WeightGroup(None, None).name
        if arch.tied_embeddings and "head.weight" in _list_tensors(ends):
            self.arch = replace(arch, tied_embeddings=False)

    def __call__(self, group: WeightGroup) -> Iterator[tuple[str, np.ndarray]]:
        self._check_group(group)
        tensor_specs = specs(self.arch, group.kind, self._int8)
        small = [name for name, spec in tensor_specs.items() if not spec.is_large]
        for names in small, *([name] for name in tensor_specs if name not in small):
            yield from _restore(self._folder / group.name, names).items()

    def matrix_dtypes(self) -> set[str]:
        return {dtype for group in weight_groups(self.arch) for dtype in self._check_group(group)}

    def _check_group(self, group: WeightGroup) -> set[str]:
        """Check the group's metadata, which is read only once. Returns its matrices' dtypes."""
        if group not in self._checked:
            path = self._folder / group.name
            tensor_specs = specs(self.arch, group.kind, self._int8)
            stored = _list_tensors(path)
            for name, spec in tensor_specs.items():
                self._check(path, name, stored.get(name), spec)
            self._checked[group] = {
                str(stored[name].dtype) for name, spec in tensor_specs.items() if spec.is_large
            }
        return self._checked[group]

    def _check(self, path: Any, name: str, stored: Any, spec: Spec) -> None:
        if stored is None:
            raise StartupError(f"{path} has no tensor {name}")
        if (shape := tuple(stored.shape)) != spec.shape:
            raise StartupError(
                f"the tensor {name} in {path} has shape {shape}; the config says {spec.shape}"
            )
        allowed = ("int8",) if self._int8 and spec.is_large else _FLOATS
        if str(stored.dtype) not in allowed:
            raise StartupError(
                f"the tensor {name} in {path} is {stored.dtype}; "
                f"{MANIFEST} calls for {' or '.join(allowed)}"
            )


def _list_tensors(path: Any) -> dict[str, Any]:
    with _reading(path) as checkpointer:
        return checkpointer.metadata(path).item_metadata.tree


def _restore(path: Any, names: list[str]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    wanted = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    only = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), wanted, partial_restore=True)
    with _reading(path) as checkpointer:
        return checkpointer.restore(path, only)


@contextmanager
def _reading(path: Any) -> Iterator[Any]:
    try:
        with _checkpointer() as checkpointer:
            yield checkpointer
    except Exception as error:  # Orbax and TensorStore raise errors of many types
        raise StartupError(f"cannot read {path}: {first_line(error)[:300]}") from None
