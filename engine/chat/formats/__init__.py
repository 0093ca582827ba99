"""The tool-call formats. Every `CallFormat` subclass in this folder is found and registered."""

import inspect
import pkgutil
from importlib import import_module

from ....sampling.constraints import THINK_END, THINK_START
from .base import CallFormat
from .hermes import Hermes

_MODULES = [import_module(f".{each.name}", __name__) for each in pkgutil.iter_modules(__path__)]
_CLASSES = dict.fromkeys(
    found
    for module in _MODULES
    for _, found in inspect.getmembers(module, inspect.isclass)
    if issubclass(found, CallFormat) and found is not CallFormat
)
FORMATS = sorted((each() for each in _CLASSES), key=lambda each: -each.priority)
PARSER_NAMES = tuple(sorted({each.name for each in FORMATS}))
FALLBACK = Hermes()  # for forced calls on a model that has no format of its own
# These tokens structure a reply, so parsers must see them even if the tokenizer calls them special.
MARKERS = frozenset({THINK_START, THINK_END, *(text for each in FORMATS for text in each.markers)})


def choose_format(parser: str, template: str) -> CallFormat | None:
    """`parser` is the value of --tool-call-parser. The template chooses among its variants."""
    named = [each for each in FORMATS if parser in ("auto", each.name)]
    matching = next((each for each in named if each.matches(template)), None)
    return matching if parser == "auto" else matching or named[-1]
