"""Reads an attached file that holds only text."""

import base64
from urllib.parse import unquote_to_bytes

from ...sampling.errors import InvalidRequestError

_NOT_TEXT = ("image/", "audio/", "video/", "application/pdf")


def text_of_file(data: str, path: str, media_type: str | None = None) -> str:
    """`data` is a data URL or bare base64. Clients label text loosely, so its bytes decide."""
    header = ";base64"
    if data.startswith("data:"):
        header, _, data = data.removeprefix("data:").partition(",")
    try:
        is_base64 = header.endswith(";base64")
        raw = (
            base64.b64decode("".join(data.split()), validate=True)
            if is_base64
            else unquote_to_bytes(data)
        )
        text = raw.decode("utf-8-sig")
    except ValueError:
        text = None
    is_media = (media_type or header).lower().startswith(_NOT_TEXT)
    if text is None or is_media or "\0" in text or text.startswith("%PDF-"):
        message = f"{path}: only text is supported, and this is not a file of UTF-8 text in base64"
        raise InvalidRequestError(path, message)
    return text
