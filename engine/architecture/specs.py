"""How a layer declares its tensors: their names, logical axes and shapes.

The axes' names decide the sharding (distributed/sharding.py). Converted checkpoints store tensors
under these names and shapes, so changing one changes that format.
"""

import math
from typing import NamedTuple

Size = int | tuple[int, int]  # a pair is a count of heads, and the size of each


class Spec(NamedTuple):
    axes: tuple[str, ...]  # a matrix ends in (outputs, inputs)
    shape: tuple[int, ...]
    is_large: bool = False  # it takes the model's dtype, or is quantized; the others are float32
    kv_heads: int = 0  # how many heads lie along its "kv_heads" axis


Specs = dict[str, Spec]  # by names such as "query.weight"


def matrix(module: str, *, biased: bool = False, **axes: Size) -> Specs:
    """The tensors of a linear layer. The axes are (outputs, inputs), after "experts" if any."""
    weight = _spec(axes)._replace(is_large=True)
    bias = Spec(weight.axes[:-1], weight.shape[:-1], kv_heads=weight.kv_heads)
    return {f"{module}.weight": weight} | ({f"{module}.bias": bias} if biased else {})


def small(module: str, *, biased: bool = False, **axes: Size) -> Specs:
    """The tensors of a module that stays in float32, such as a norm or a router."""
    weight = _spec(axes)
    bias = weight._replace(axes=weight.axes[:1], shape=weight.shape[:1])
    return {f"{module}.weight": weight} | ({f"{module}.bias": bias} if biased else {})


def _spec(axes: dict[str, Size]) -> Spec:
    factors = {axis: size if isinstance(size, tuple) else (size,) for axis, size in axes.items()}
    shape = tuple(map(math.prod, factors.values()))
    return Spec(tuple(axes), shape, kv_heads=factors.get("kv_heads", (0,))[0])
