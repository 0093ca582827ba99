"""The weights of a converted checkpoint: one Orbax checkpoint for each block of tensors.

A block is a flat dict of whole arrays, so nothing in it depends on a mesh, and neither writing nor
reading holds more than one layer in the host's memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..errors import StartupError, first_line
from ..models.architecture import Architecture
from ..models.tensors import Block, specs


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Each host works alone, so none waits at a barrier for the others.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def write_block(folder: Any, block: Block, tensors: dict[str, np.ndarray]) -> None:
    with _checkpointer() as checkpointer:
        checkpointer.save(folder / block.name, tensors)


@dataclass(frozen=True)
class OrbaxReader:
    folder: Any  # an `epath.Path`
    arch: Architecture
    int8: bool

    def __call__(self, block: Block) -> Iterator[tuple[str, np.ndarray]]:
        path = self.folder / block.name
        try:
            with _checkpointer() as checkpointer:
                tensors = checkpointer.restore(path)
        except Exception as error:  # Orbax and TensorStore raise every kind
            raise StartupError(f"cannot read {path}: {first_line(error)[:300]}") from None
        for name, spec in specs(self.arch, block.kind, self.int8).items():
            if name not in tensors:
                raise StartupError(f"{path} has no tensor {name}")
            if (tensor := np.asarray(tensors.pop(name))).shape != spec.shape:
                raise StartupError(
                    f"the tensor {name} in {path} has shape {tensor.shape}; "
                    f"the config says {spec.shape}"
                )
            yield name, tensor
