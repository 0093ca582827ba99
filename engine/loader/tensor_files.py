"""Lists and reads the tensors of safetensors files.

A file is the header's length in 8 bytes, a JSON header, and then the data. The library checks a
file, but the tensors are read here: it has no FP8 for NumPy, and parses the header, which may list
100,000 tensors, each time that a file is opened.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import StartupError, first_line
from .config_files import read_json

SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
FLOATS = "float32", "float16", "bfloat16"
_DTYPES = {
    **{"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"},
    **{"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8", "F8_E8M0": "uint8"},
}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    stored_dtype: str  # as safetensors or NumPy spells it
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return _DTYPES.get(self.stored_dtype, self.stored_dtype)

    def check_dtype(self, *allowed: str) -> None:
        if self.dtype not in allowed:
            message = f"the tensor {self.name} is {self.stored_dtype}, which is not supported"
            raise StartupError(message)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Axes of size 1 do not count."""
        if [n for n in self.shape if n != 1] != [n for n in shape if n != 1]:
            raise StartupError(
                f"the tensor {self.name} has shape {self.shape}; the config says {shape}"
            )

    def read(self) -> np.ndarray:
        return np.array(self.mapped())

    def equals(self, other: "StoredTensor") -> bool:
        return np.array_equal(self.mapped(), other.mapped())

    def mapped(self) -> np.ndarray:
        """Its values on the host. They are not a copy, so they must not be kept."""
        raise NotImplementedError


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    file: Path
    offset: int

    def mapped(self) -> np.ndarray:
        """A view of the file, whose pages are read as they are touched, and freed with it."""
        dtype = jnp.dtype(self.dtype)
        size = math.prod(self.shape) * dtype.itemsize
        try:
            data = np.memmap(self.file, np.uint8, "r", self.offset, size)
        except ValueError:
            raise _cut_short(self.file, self.name) from None
        except OSError as error:
            raise StartupError(f"cannot read {self.file}: {first_line(error)}") from None
        return np.asarray(data).view(dtype).reshape(self.shape)


def read_weight_map(folder: Path) -> dict[str, str] | None:
    """The file of each tensor, or None if they are all in `SINGLE`."""
    # As in transformers, a single file outranks an index, which may be left from an older save.
    if (folder / SINGLE).is_file() or not (folder / _INDEX).is_file():
        return None
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{folder / _INDEX} has no weight_map")
    return {name: str(file) for name, file in shards.items()}


def list_tensors(*files: Path) -> list[StoredTensor]:
    return [tensor for file in files for tensor in _list_one(file)]


def _list_one(file: Path) -> list[StoredTensor]:
    try:
        with safe_open(file, framework="numpy"):
            start, header = _read_header(file)
    except (SafetensorError, OSError) as error:
        if name := _first_truncated(file):
            raise _cut_short(file, name) from None
        raise StartupError(f"cannot read {file}: {first_line(error)}") from None
    return [
        FileTensor(name, at["dtype"], tuple(at["shape"]), file, start + at["data_offsets"][0])
        for name, at in header.items()
    ]


def _read_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(size, 10**8)))
        return stream.tell(), {name: header[name] for name in header if name != "__metadata__"}


def _first_truncated(file: Path) -> str | None:
    """The first tensor that runs past the end of the file, which safetensors does not report."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        start, header = _read_header(file)
        ends = {name: start + entry["data_offsets"][1] for name, entry in header.items()}
        size = file.stat().st_size
        return min((name for name in ends if ends[name] > size), key=ends.__getitem__)
    return None


def _cut_short(file: Path, name: str) -> StartupError:
    return StartupError(f"{file} is cut short in the tensor {name}; fetch it again")
