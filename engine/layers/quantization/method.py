"""What a quantization method is. A matrix with no method is held as floats."""

from typing import Any, NamedTuple, Protocol

from ....sampling.shapes import Array
from ...architecture.specs import Spec


class Part(NamedTuple):
    """One tensor of a module, in the form in which it is loaded and converted."""

    spec: Spec
    dtype: str | None = None  # `None` is any float
    packing: int = 1  # how many inputs each element holds


class Method(Protocol):
    """How one module's matrix is held. It is hashable, since programs are compiled for it."""

    def parts(self, weight: Spec) -> dict[str, Part]:
        """The tensors that stand for the matrix `weight`, by names such as "weight" and "scale"."""
        ...

    def quantize(self, weight: Array) -> dict[str, Array]:
        """Round a matrix of floats to those parts."""
        ...

    def alignment(self, inputs: int, devices: int) -> int:
        """Where the inputs are padded for a mesh, each device gets a multiple of this many."""
        ...

    def bind(self, shards: dict[str, Array], weight: Spec) -> dict[str, Any]:
        """Turn one device's shards of the parts into what layers/linear builds the product from."""
        ...


def is_embedding(module: str) -> bool:
    """Whether the module's rows are looked up by token."""
    return "embedding" in module
