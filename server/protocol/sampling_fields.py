"""The sampling options as fields of request bodies, made from their declarations."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field, create_model

from ...sampling.checks import Integer, Number
from ...sampling.errors import refuse
from ...sampling.params import NO_LIMIT, OPTIONS
from .base import WireModel

# Each route has its own spelling of these.
_SPELT_BY_THE_ROUTE = {"top_logprobs", "prompt_logprobs", "structured_outputs"}
# Messages and Responses lack these, or have their own names for them.
_NOT_ON_EVERY_ROUTE = {
    "n",
    "max_tokens",
    "stop",
    "stop_token_ids",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "logprobs_mode",
}


def option_field(name: str) -> Any:
    """An optional field with the option's help. `SamplingParams` checks the range later."""
    declared = OPTIONS[name]
    ranged = isinstance(declared.type, Integer | Number)
    return Field(None, description=declared.help + f" It must be {declared.type}." * ranged)


def token_limit(field: str, value: int | None) -> int | None:
    """Checks a limit of a route whose reply must have a token. Returns `None` for no limit."""
    if value is not None and value < 1 and value != NO_LIMIT:
        raise refuse(field, "an integer from 1, or -1 for no limit", value)
    return None if value == NO_LIMIT else value


def _model_of(names: Iterable[str]) -> type[WireModel]:
    fields: dict[str, Any] = {
        name: (OPTIONS[name].type.json_type | None, option_field(name)) for name in names
    }
    return create_model("Options", __base__=WireModel, **fields)


_ALL = [name for name in OPTIONS if name not in _SPELT_BY_THE_ROUTE]
_COMMON = [name for name in _ALL if name not in _NOT_ON_EVERY_ROUTE]


class CommonSamplingFields(_model_of(_COMMON)):
    """The options that every generation route takes. A new option is among them."""

    def sampling_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COMMON}


class SamplingFields(_model_of(_ALL)):
    """The options of chat completions, legacy completions and /generate."""

    def sampling_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ALL}
