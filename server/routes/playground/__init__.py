"""The playground at `/`: a few static files, which call the ordinary routes."""

import json
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, HTTPException, Response

from ....sampling.checks import Integer, Number, OneOf
from ....sampling.params import OPTIONS, Option

router = APIRouter(include_in_schema=False)

_SAFE_INTEGER = 2**53 - 1  # JavaScript's


def _control(declared: Option) -> dict[str, Any]:
    """The properties of an option's <input>, or the choices of its <select>."""
    kind, shared = declared.type, {"group": declared.group, "title": declared.help}
    if isinstance(kind, OneOf):
        return shared | {"choices": kind.choices}
    if kind.json_type is bool:
        return shared | {"type": "checkbox", "defaultChecked": declared.default}
    shared["placeholder"] = declared.example
    if isinstance(kind, Integer | Number):
        bounds = {"min": max(kind.low, -_SAFE_INTEGER), "max": min(kind.high, _SAFE_INTEGER)}
        return shared | bounds | {"type": "number", "step": 1 if kind.json_type is int else "any"}
    return shared | {"type": "text", "spellcheck": False}


_CONTROLS = {name: _control(declared) for name, declared in OPTIONS.items() if declared.group}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_FILES = {file.name: file.read_bytes() for file in (files(__name__) / "static").iterdir()}
_FILES["controls.js"] = f"export default {json.dumps(_CONTROLS)};\n".encode()
# Nothing from elsewhere loads, and no inline script runs, whatever a model writes.
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/")
async def page() -> Response:
    return await asset("index.html")


@router.get("/playground/{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])
