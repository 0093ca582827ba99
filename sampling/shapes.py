"""Shape annotations in jaxtyping's notation, `Float[Array, "rows vocab"]`, for readers only.

They are plain `Annotated`, so that the engine runs on a host that has only JAX, Flax and
transformers.
"""

from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Annotated as UInt

from jax import Array

__all__ = ["Array", "Bool", "Float", "Int", "UInt"]
