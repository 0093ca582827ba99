"""Logits in, tokens out. Knows no model, scheduler or HTTP."""

from .errors import InvalidRequestError
from .params import SamplingParams
from .rows import make_state
from .state import SamplerState
from .step import Failure, Sampled, sample

__all__ = [
    "Failure",
    "InvalidRequestError",
    "Sampled",
    "SamplerState",
    "SamplingParams",
    "make_state",
    "sample",
]
