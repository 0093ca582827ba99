"""Makes a task of each entry of a batch file."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..http.errors import ApiError
from ..http.limits import check_json_size
from .disk_set import DiskSet
from .entries import UNDECODABLE, read_entries

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate"


@dataclass(frozen=True)
class Task:
    line: int
    custom_id: str | None
    url: str = ""
    body: bytes = b""  # for a refusal, this is the line itself
    refusal: ApiError | None = None  # set if the line is not a valid request

    @property
    def id(self) -> str:
        """A hash of the request and not of its line number, so a rerun recognises its rows."""
        facts = json.dumps([self.custom_id, self.url]).encode() + self.body
        return "batch_req_" + hashlib.sha256(facts).hexdigest()[:32]

    def body_to_send(self, seed: int | None) -> bytes:
        """With `--seed`, a body that has none gets one that depends on no other line."""
        if seed is None:
            return self.body
        body = json.loads(self.body)
        nested = body.get("sampling_params")
        for options in body, nested if isinstance(nested, dict) else {}:
            if any(options.get(name) is not None for name in ("seed", "sampling_seed")):
                return self.body
        own = int.from_bytes(hashlib.sha256(f"{seed} {self.id}".encode()).digest()[:7])
        return json.dumps(body | {"seed": own}).encode()


def read_tasks(path: Path, longest: int) -> Iterator[Task]:
    with closing(DiskSet()) as claimed:
        for number, text in read_entries(path, longest):
            custom_id = None
            try:
                row = _parse(text, longest)
                custom_id = _custom_id(row)
                if not claimed.add(json.dumps(custom_id)):
                    message = "an earlier line has this custom_id"
                    raise ApiError(400, message, "custom_id", "duplicate_custom_id")
                task = Task(number, custom_id, *_request(row))
            except ApiError as refusal:
                task = Task(number, custom_id, body=text.encode(errors="replace"), refusal=refusal)
            yield task


def _parse(text: str, longest: int) -> Any:
    if len(text) > longest:
        raise ApiError(413, f"the line is over {longest:,} characters")
    if UNDECODABLE in text:
        raise ApiError(400, "the line is not valid text; save the file as UTF-8")
    check_json_size(text.encode())
    try:
        return json.loads(text)
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise ApiError(400, f"the line is not valid JSON: {reason}", code="invalid_json") from None


def _custom_id(row: Any) -> str:
    if not isinstance(row, dict):
        raise ApiError(400, "the line must be an object with custom_id, method, url and body")
    if not isinstance(row.get("custom_id"), str):
        raise ApiError(400, "custom_id must be a string", "custom_id")
    return row["custom_id"]


def _request(row: dict[str, Any]) -> tuple[str, bytes]:
    if row.get("method") is not None and str(row["method"]).strip().upper() != "POST":
        raise ApiError(400, "method must be POST", "method")
    if row.get("url") not in ROUTES:
        raise ApiError(400, f"url must be one of {', '.join(ROUTES)}", "url")
    if not isinstance(row.get("body"), dict):
        raise ApiError(400, "body must be an object", "body")
    if row["body"].get("stream"):
        raise ApiError(400, "stream is not supported in a batch", "body.stream")
    return row["url"], json.dumps(row["body"]).encode()
