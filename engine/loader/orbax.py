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
from ..layers.quantization.method import Part
from ..models.tensors import WeightGroup, parts, weight_groups
from .manifest import MANIFEST, Manifest
from .quantization.methods import with_converted_methods
from .tensor_files import FLOATS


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

    Its `arch` is the one given, but untied if the checkpoint has a head of its own, and with the
    manifest's methods.
    """

    def __init__(self, folder: Any, arch: Architecture, manifest: Manifest) -> None:
        """`folder` is an `epath.Path`, so it may be in a bucket."""
        self._folder = folder
        self._checked: dict[WeightGroup, set[str]] = {}  # the dtypes of each group's matrices
        ends = folder / WeightGroup(None, None).name
        if arch.tied_embeddings and "head.weight" in _list_tensors(ends):
            arch = replace(arch, tied_embeddings=False)
        self.arch = with_converted_methods(arch, manifest)

    def __call__(self, group: WeightGroup) -> Iterator[tuple[str, np.ndarray]]:
        # The caller's group may have other methods, by which it quantizes what it reads.
        group = next(own for own in weight_groups(self.arch) if own.layer == group.layer)
        self._check_group(group)
        declared = parts(self.arch, group.kind)
        small = [name for name, part in declared.items() if not part.spec.is_large]
        for names in small, *([name] for name in declared if name not in small):
            yield from _restore(self._folder / group.name, names).items()

    def matrix_dtypes(self) -> set[str]:
        """Those of the matrices that are not quantized."""
        return {dtype for group in weight_groups(self.arch) for dtype in self._check_group(group)}

    def _check_group(self, group: WeightGroup) -> set[str]:
        """Check the group's metadata, which is read only once. Returns its matrices' dtypes."""
        if group not in self._checked:
            path, declared = self._folder / group.name, parts(self.arch, group.kind)
            stored = _list_tensors(path)
            for name, part in declared.items():
                self._check(path, name, stored.get(name), part)
            self._checked[group] = {
                str(stored[name].dtype)
                for name, part in declared.items()
                if part.spec.is_large and part.dtype is None
            }
        return self._checked[group]

    def _check(self, path: Any, name: str, stored: Any, part: Part) -> None:
        if stored is None:
            raise StartupError(f"{path} has no tensor {name}")
        if (shape := tuple(stored.shape)) != part.spec.shape:
            raise StartupError(
                f"the tensor {name} in {path} has shape {shape}; the config says {part.spec.shape}"
            )
        allowed = (part.dtype,) if part.dtype else FLOATS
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
