"""Shape annotations in jaxtyping's notation, `Float[Array, "rows vocab"]`, for readers only.

They are plain `Annotated`, so that the engine runs on a host that has only JAX, Flax and
transformers.
"""

from typing import TYPE_CHECKING, Any
from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Annotated as UInt

if TYPE_CHECKING:
    from jax import Array
else:  # so that host code can name its arrays without importing JAX
    Array = Any

__all__ = ["Array", "Bool", "Float", "Int", "UInt"]
