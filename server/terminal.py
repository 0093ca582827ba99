"""`tokenloom chat`: a streaming conversation in the terminal."""

import asyncio
import json
import re
import sys
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from ..engine.errors import StartupError

PATH = "/v1/chat/completions"
# Posts a body, and passes on the reply in parts that are whole lines.
Send = Callable[[bytes, Callable[[bytes], None]], object]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


def through(routes: Any) -> Send:
    """`routes` are `LocalRoutes`, which `--url` has no need to import."""
    return lambda body, on_part: asyncio.run(routes.post(PATH, body, on_part))


def connect(url: str, api_key: str | None) -> tuple[Send, str]:
    """Also the first model that the server lists."""
    root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"content-type": "application/json"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"

    def call(path: str, body: bytes | None, on_part: Callable[[bytes], None]) -> None:
        try:
            with urllib.request.urlopen(
                urllib.request.Request(root + path, body, headers)
            ) as reply:
                for line in reply:
                    on_part(line)
        except urllib.error.HTTPError as error:
            raise StartupError(f"{root} answered {error.code}: {_message(error.read())}") from None
        except (OSError, ValueError, HTTPException) as error:
            raise StartupError(f"cannot reach {root}: {getattr(error, 'reason', error)}") from None

    parts: list[bytes] = []
    call("/v1/models", None, parts.append)
    try:
        model = json.loads(b"".join(parts))["data"][0]["id"]
    except (ValueError, LookupError, TypeError):
        raise StartupError(f"{root}/v1/models lists no model") from None
    return lambda body, on_part: call(PATH, body, on_part), model


def converse(send: Send, options: dict[str, Any], system: str | None) -> None:
    """One turn for each line of the input, until it ends."""
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
        print("Ctrl-C stops a reply, /new starts again, and Ctrl-D leaves.", file=sys.stderr)
    opening = [{"role": "system", "content": system}] if system else []
    history = list(opening)
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/new":
            history = list(opening)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _stream(send, options | {"messages": asked, "stream": True})
                history = [*asked, {"role": "assistant", "content": reply}]
            except StartupError as error:
                if not interactive:
                    raise
                print(f"error: {_CONTROL.sub('', str(error))}", file=sys.stderr)


def _stream(send: Send, body: dict[str, Any]) -> str:
    said: list[str] = []

    def show(part: bytes) -> None:
        for line in part.splitlines():
            if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                if "error" in (chunk := json.loads(data)):
                    errors.append(_message(data))
                for choice in chunk.get("choices", ()):
                    thought = choice["delta"].get("reasoning_content") or ""
                    said.append(choice["delta"].get("content") or "")
                    print(_CONTROL.sub("", thought), end="", file=sys.stderr, flush=True)
                    print(_CONTROL.sub("", said[-1]), end="", flush=True)

    errors: list[str] = []
    try:
        send(json.dumps(body).encode(), show)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    finally:
        print(end="\n" * bool(said), flush=True)
    if errors:
        raise StartupError(errors[0])
    return "".join(said)


def _message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:200].decode(errors="replace")
