"""The weights of a converted checkpoint: one Orbax checkpoint for each block of tensors.

A block is a flat dict of whole arrays, so nothing in it depends on a mesh. It is written at once,
and read one large tensor at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..architecture import Architecture
from ..errors import StartupError, first_line
from ..models.tensors import Spec, WeightGroup, specs, weight_groups
from .manifest import MANIFEST

_FLOATS = ("float32", "float16", "bfloat16")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Each host works alone, so none waits at a barrier for the others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def write_block(folder: Any, block: WeightGroup, tensors: dict[str, np.ndarray]) -> None:
    with _checkpointer() as checkpointer:
        checkpointer.save(folder / block.name, tensors)


@dataclass(frozen=True)
class OrbaxReader:
    folder: Any  # an `epath.Path`
    arch: Architecture
    int8: bool

    def __call__(self, block: WeightGroup) -> Iterator[tuple[str, np.ndarray]]:
        path, described = self.folder / block.name, specs(self.arch, block.kind, self.int8)
        self._checked_metadata(block)
        small = [name for name, spec in described.items() if not spec.is_large]
        for names in small, *([name] for name in described if name not in small):
            yield from _restore(path, names).items()

    def matrix_dtypes(self) -> set[str]:
        metadata = (self._checked_metadata(block) for block in weight_groups(self.arch))
        return {str(stored.dtype) for block in metadata for spec, stored in block if spec.is_large}

    def _checked_metadata(self, block: WeightGroup) -> list[tuple[Spec, Any]]:
        path, described = self.folder / block.name, specs(self.arch, block.kind, self.int8)
        with _reading(path) as checkpointer:
            stored = checkpointer.metadata(path).item_metadata.tree
        for name, spec in described.items():
            self._check(path, name, stored.get(name), spec)
        return [(spec, stored[name]) for name, spec in described.items()]

    def _check(self, path: Any, name: str, stored: Any, spec: Spec) -> None:
        if stored is None:
            raise StartupError(f"{path} has no tensor {name}")
        if (shape := tuple(stored.shape)) != spec.shape:
            raise StartupError(
                f"the tensor {name} in {path} has shape {shape}; the config says {spec.shape}"
            )
        allowed = ("int8",) if self.int8 and spec.is_large else _FLOATS
        if str(stored.dtype) not in allowed:
            raise StartupError(
                f"the tensor {name} in {path} is {stored.dtype}; "
                f"{MANIFEST} calls for {' or '.join(allowed)}"
            )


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
    except Exception as error:  # Orbax and TensorStore raise every kind
        raise StartupError(f"cannot read {path}: {first_line(error)[:300]}") from None
