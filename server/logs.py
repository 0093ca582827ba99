"""The log: one entry a line, with the id of the request that caused it."""

import logging
import re
from contextvars import ContextVar

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    """Only an entry starts at the margin, so no text from a client can pass for one."""

    def format(self, record: logging.LogRecord) -> str:
        record.request = f"[{current}] " if (current := request_id.get()) else ""
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


def log_to_stderr(process: str = "") -> None:
    handler, source = logging.StreamHandler(), f"[{process}] " if process else "%(request)s"
    handler.setFormatter(_Formatter(f"%(asctime)s %(levelname)s {source}%(message)s", "%H:%M:%S"))
    for name, level in ("tokenloom", logging.INFO), ("uvicorn", logging.ERROR):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
