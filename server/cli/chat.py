"""`tokenloom chat`: a streaming conversation in the terminal."""

import io
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...engine.errors import StartupError
from .client import RefusedError, stream_chunk

# Posts a body to a path, and passes on each line of the reply.
Call = Callable[[str, bytes, Callable[[bytes], None]], None]

_HELP = "Ctrl-C stops a reply, /new starts again, and /exit or Ctrl-D leaves."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


def converse(call: Call, options: dict[str, Any], system: str | None) -> None:
    """Takes one turn for each line of the input, until it ends."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack a character of the model's
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
        _note(_HELP)
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, str]] = []
    while (line := _read_line(interactive)) != "/exit":
        if line == "/new":
            history = []
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                text = _ask(call, options | {"messages": opening + asked}, interactive)
            except StartupError as error:
                # Earlier turns had the same options, so a refusal is of the conversation.
                hint = " (/new starts again)" if history and isinstance(error, RefusedError) else ""
                message = _CONTROL.sub("", f"{error}{hint}")
                if not interactive:
                    raise StartupError(message) from None
                _note(f"error: {message}")
            else:
                if text:  # some templates and servers refuse an empty turn
                    history = [*asked, {"role": "assistant", "content": text}]


def _read_line(interactive: bool) -> str:
    try:
        return input("\n> " if interactive else "").strip()
    except EOFError:
        return "/exit"
    except KeyboardInterrupt:
        if not interactive:
            raise
        return ""


def _ask(call: Call, body: dict[str, Any], interactive: bool) -> str:
    reply = _Reply()
    try:
        call("/v1/chat/completions", json.dumps(body | {"stream": True}).encode(), reply.show)
    except KeyboardInterrupt:
        if not interactive:
            raise
        return reply.text
    finally:
        if reply.started:
            print(flush=True)
    if not reply.done:
        raise StartupError("the connection closed before the reply ended")
    if reply.finish_reason == "length" and "max_tokens" in body:
        _note("[cut off at --max-tokens]")
    elif reply.finish_reason == "length":
        _note("[cut off at the length limit; if the context is full, /new starts again]")
    return reply.text


class _Reply:
    def __init__(self) -> None:
        self.text = ""
        self.started = self.done = False
        self.finish_reason: str | None = None

    def show(self, line: bytes) -> None:
        self.done |= line.removeprefix(b"data:").strip() == b"[DONE]"
        for choice in stream_chunk(line).get("choices") or ():
            delta = choice.get("delta") or {}
            thought, said = delta.get("reasoning_content") or "", delta.get("content") or ""
            self.text += said
            self.started = True
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            print(_CONTROL.sub("", thought), end="", file=sys.stderr, flush=True)
            print(_CONTROL.sub("", said), end="", flush=True)


def _note(text: str) -> None:
    print(text, file=sys.stderr)
