"""Logits in, tokens out. Knows no model, scheduler or HTTP."""

from typing import TYPE_CHECKING

from .errors import InvalidRequestError
from .lazy import lazy_exports
from .params import SamplingParams

if TYPE_CHECKING:
    from .ops.sampler import Failure, Sampled, sample
    from .ops.state import SamplerState, make_state
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            ".ops.sampler": ("Failure", "Sampled", "sample"),
            ".ops.state": ("SamplerState", "make_state"),
        },
    )

__all__ = [
    "Failure",
    "InvalidRequestError",
    "Sampled",
    "SamplerState",
    "SamplingParams",
    "make_state",
    "sample",
]
