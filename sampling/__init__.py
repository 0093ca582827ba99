"""Logits in, tokens out. Knows no model, scheduler or HTTP."""

from .errors import InvalidRequestError
from .ops.sampler import Failure, Sampled, sample
from .ops.state import SamplerState
from .params import SamplingParams
from .rows import make_state

__all__ = [
    "Failure",
    "InvalidRequestError",
    "Sampled",
    "SamplerState",
    "SamplingParams",
    "make_state",
    "sample",
]
