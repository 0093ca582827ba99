"""OpenAI's custom tools, which take free text. To a model, each is a function of one string."""

import json
import re
from typing import Any, Literal

from pydantic import Field

from ...engine.chat.tools import Tool
from .base import WireModel, required

_KEY = "input"
_OPENING = re.compile(rf'\s*\{{\s*"{_KEY}"\s*:\s*"')
_WHOLE_ESCAPES = re.compile(r'(?:[^"\\]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_LEADING_FLAGS = re.compile(r"(?:\(\?[a-z]+\))?")
_LONGEST_OPENING = 256


class Grammar(WireModel):
    syntax: Literal["lark", "regex"] | None = Field(None, description="Only regex is enforced.")
    definition: str | None = Field(None, description="The grammar, which the model sees.")


class InputFormat(Grammar):
    type: Literal["text", "grammar"] = Field(description="Any text, or text in a grammar.")
    grammar: Grammar | None = Field(None, description="Where chat puts syntax and definition.")

    @property
    def is_lark(self) -> bool:
        """Such a format is not enforced, so it belongs in x-ignored-fields."""
        return self.type == "grammar" and (self.grammar or self).syntax == "lark"


def custom_tool(name: str, description: str | None, form: InputFormat | None, path: str) -> Tool:
    """`path` is that of the format. A regex makes the tool strict, so that it always holds."""
    text: dict[str, Any] = {"type": "string", "description": "The tool's whole input, as text."}
    if form is not None and form.type == "grammar":
        grammar, path = (form.grammar, f"{path}.grammar") if form.grammar else (form, path)
        definition = required(grammar.definition, f"{path}.definition")
        if required(grammar.syntax, f"{path}.syntax") == "regex":
            text["pattern"] = _anchored(definition)
        # Some templates show only a parameter's type, but all show the tool's description.
        kind = "regex" if "pattern" in text else "Lark grammar"
        rule = f"The input must match this {kind}:\n{definition}"
        description = f"{description}\n\n{rule}" if description else rule
    schema = {"type": "object", "properties": {_KEY: text}, "required": [_KEY]}
    return Tool(name, description, schema | {"additionalProperties": False}, "pattern" in text)


def _anchored(regex: str) -> str:
    """A format must match the whole input, where a schema's pattern may match any part."""
    flags = _LEADING_FLAGS.match(regex)
    start = flags.end() if flags else 0
    return f"{regex[:start]}^(?:{regex[start:]})$"


def arguments_of(text: str) -> str:
    """The function's arguments for a custom call's input."""
    return json.dumps({_KEY: text}, ensure_ascii=False)


def input_of(arguments: str) -> str:
    """A custom call's input. It equals the joined pieces of an `InputReader`."""
    reader = InputReader()
    return reader.feed(arguments) + reader.finish()


class InputReader:
    """Turns a call's arguments into its input, as they stream."""

    def __init__(self) -> None:
        self._held, self._state = "", "before"

    def feed(self, piece: str) -> str:
        if self._state == "after":
            return ""
        self._held += piece
        if self._state == "before":
            if not (opening := _OPENING.match(self._held, 0, _LONGEST_OPENING)):
                return ""
            self._held, self._state = self._held[opening.end() :], "inside"
        whole = _WHOLE_ESCAPES.match(self._held)
        end = whole.end() if whole else 0
        text = json.loads(f'"{self._held[:end]}"', strict=False)
        if self._held.startswith('"', end):
            self._state = "after"
        elif "\ud800" <= text[-1:] < "\udc00":  # the other half of the pair is still to come
            text, end = text[:-1], end - len(r"\ud800")
        self._held = self._held[end:]
        return _well_formed(text)

    def finish(self) -> str:
        """With no grammar, a model may misname the string. Anything else is passed on as it is."""
        if self._state != "before":
            return ""
        try:
            arguments = json.loads(self._held)
        except (ValueError, RecursionError):
            return "" if f'{{"{_KEY}":'.startswith("".join(self._held.split())) else self._held
        match arguments:
            case {"input": str(text)}:
                return _well_formed(text)
            case dict() if len(arguments) < 2:
                text = next(iter(arguments.values()), "")
                return _well_formed(text) if isinstance(text, str) else self._held
            case _:
                return self._held


def _well_formed(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
