"""The playground at `/`: a few static files, which call the ordinary routes."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_FILES = {file.name: file.read_bytes() for file in (files(__name__) / "static").iterdir()}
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
