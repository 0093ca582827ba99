"""A small client for an OpenAI-style server, for the commands that take `--url`."""

import json
import urllib.error
import urllib.request
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from http.client import HTTPException
from typing import Any

from ...engine.errors import StartupError


class RefusedError(StartupError):
    """The server refused the request as bad input."""


class RemoteClient:
    """Every failure is a `StartupError`, whose message is fit for a user."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    def call(self, path: str, body: bytes | None, on_line: Callable[[bytes], None]) -> None:
        with closing(self._lines(path, body)) as lines:
            for line in lines:
                on_line(line)

    def _lines(self, path: str, body: bytes | None) -> Generator[bytes, None, None]:
        root = self._root
        try:
            request = urllib.request.Request(root + path, body, self._headers)
            with urllib.request.urlopen(request) as reply:
                yield from reply
        except urllib.error.HTTPError as error:
            kind = RefusedError if error.code == 400 else StartupError
            raise kind(f"{root} answered {error.code}: {_message(error.read())}") from None
        except (OSError, ValueError, HTTPException) as error:
            raise StartupError(f"cannot reach {root}: {getattr(error, 'reason', error)}") from None

    def first_model(self) -> str:
        lines: list[bytes] = []
        self.call("/v1/models", None, lines.append)
        try:
            return json.loads(b"".join(lines))["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise StartupError(f"{self._root}/v1/models lists no model") from None


def stream_chunk(line: bytes) -> dict[str, Any]:
    """Parses one line of a reply, which may hold nothing. An error in it is raised."""
    if not (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
        return {}
    try:
        chunk = json.loads(data)
    except ValueError:
        raise StartupError("the reply was cut short, or is not JSON") from None
    if error := chunk.get("error"):
        refused = isinstance(error, dict) and error.get("type") == "invalid_request_error"
        raise (RefusedError if refused else StartupError)(_message(data))
    return chunk


def _message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:200].decode(errors="replace")
