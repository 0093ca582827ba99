"""The tool-call formats. Every `CallFormat` subclass in this folder is found and registered."""

import inspect
import pkgutil
from importlib import import_module

from ..reasoning import REASONING_FORMATS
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
PARSER_NAMES = tuple(
    sorted({"generic", *(n for each in FORMATS for n in (each.name, *each.aliases))})
)
GENERIC = Hermes()  # for a model that has no format of its own, or one that is unknown
# These tokens structure a reply, so parsers must see them even if the tokenizer calls them special.
MARKERS = frozenset().union(*REASONING_FORMATS.values(), *(each.markers for each in FORMATS))


def choose_format(parser: str, template: str) -> CallFormat | None:
    """`parser` is the value of --tool-call-parser. The template chooses among its variants."""
    named = [each for each in FORMATS if parser in ("auto", each.name, *each.aliases)]
    matching = next((each for each in named if each.matches(template)), None)
    return matching if parser in ("auto", "generic") else matching or named[-1]
