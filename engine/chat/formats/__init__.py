"""The tool-call formats. Every public `CallFormat` subclass in this folder is registered."""

import inspect
import pkgutil
from collections.abc import Callable
from importlib import import_module

from ...tokenizer.tokenizer import Tokenizer
from ..reasoning import REASONING_FORMATS
from .base import CallFormat
from .hermes import Hermes

_MODULES = [import_module(f".{each.name}", __name__) for each in pkgutil.iter_modules(__path__)]
_CLASSES = dict.fromkeys(
    found
    for module in _MODULES
    for name, found in inspect.getmembers(module, inspect.isclass)
    if issubclass(found, CallFormat) and found is not CallFormat and not name.startswith("_")
)
FORMATS = sorted((each() for each in _CLASSES), key=lambda each: -each.priority)
PARSER_NAMES = tuple(
    sorted({"generic", *(n for each in FORMATS for n in (each.name, *each.aliases))})
)
GENERIC = Hermes()  # for a model that has no format of its own, or one that is unknown
# These tokens structure a reply, so parsers must see them even if the tokenizer calls them special.
# Each comes with a test of the chat templates under which it does.
MARKERS: dict[str, Callable[[str], bool]] = {
    **{marker: each.matches for each in FORMATS for marker in each.shared_markers},
    **{m: lambda _: True for each in (*REASONING_FORMATS, *FORMATS) for m in each.markers},
}


def choose_format(parser: str, template: str) -> CallFormat | None:
    """`parser` is the value of --tool-call-parser. The template chooses among its variants."""
    named = [each for each in FORMATS if parser in ("auto", each.name, *each.aliases)]
    matching = next((each for each in named if each.matches(template)), None)
    if matching or parser in ("auto", "generic"):
        return matching
    return ([each for each in named if each.name == parser] or named)[-1]


def format_end_ids(tokenizer: Tokenizer) -> set[int]:
    """The tokens that end a reply in the template's format. Some checkpoints list only a few."""
    form = choose_format("auto", str(tokenizer.backend.chat_template))
    added = tokenizer.backend.added_tokens_decoder.items()
    return {index for index, token in added if form and token.content in form.end_tokens}
