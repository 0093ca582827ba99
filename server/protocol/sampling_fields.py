"""The sampling options as fields of request bodies, made from their declarations."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pydantic import Field, create_model

from ...sampling.checks import Integer, Number
from ...sampling.errors import InvalidRequestError, refuse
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
# Other servers' names, each with its option and the value that changes nothing. Front ends that
# suit many servers send that value beside a real one under another name.
_ALIASES = {
    "max_completion_tokens": ("max_tokens", None),
    "max_new_tokens": ("max_tokens", NO_LIMIT),
    "n_predict": ("max_tokens", NO_LIMIT),
    "min_new_tokens": ("min_tokens", 0),
    "repeat_penalty": ("repetition_penalty", 1),
    "no_stop_trim": ("include_stop_str_in_output", False),
    "sampling_seed": ("seed", None),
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


class Spelling(NamedTuple):
    """One field of a body, as the option that it sets."""

    path: str
    option: str
    value: Any
    gives_way: bool = False  # to another field that sets the option


class SamplingFields(_model_of(_ALL)):
    """The options of chat completions, legacy completions and /generate."""

    max_completion_tokens: int | None = Field(None, description="As max_tokens, and ahead of it.")
    max_new_tokens: int | None = Field(None, description="As max_tokens.")
    n_predict: int | None = Field(None, description="As max_tokens.")
    min_new_tokens: int | None = Field(None, description="As min_tokens.")
    repeat_penalty: float | None = Field(None, description="As repetition_penalty.")
    no_stop_trim: bool | None = Field(None, description="As include_stop_str_in_output.")
    sampling_seed: int | None = Field(None, description="As seed.")

    def spellings(self) -> list[Spelling]:
        superseded = self.max_completion_tokens is not None or vars(self)["max_tokens"] == NO_LIMIT
        found = [
            Spelling(name, name, getattr(self, name), superseded and name == "max_tokens")
            for name in _ALL
        ]
        for name, (option, neutral) in _ALIASES.items():
            value = getattr(self, name)
            found.append(Spelling(name, option, value, value == neutral))
        return found


def merge_spellings(spellings: Iterable[Spelling]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the options that are set, and the field that set each."""
    options, names = {}, {}
    for path, option, value, gives_way in sorted(spellings, key=lambda each: each.gives_way):
        if value is None:
            continue
        if option not in options:
            options[option], names[option] = value, path
        elif options[option] != value and not gives_way:
            raise InvalidRequestError(path, f"{path} and {names[option]} cannot both be set")
    return options, names


def default_limit(options: Mapping[str, Any], default: int) -> int | None:
    """A route's own default must not apply to a request that asks for no limit."""
    return None if options.get("max_tokens") == NO_LIMIT else default
