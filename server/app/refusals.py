"""Counts the requests that ended in an error, and logs them at a bounded rate."""

import logging
import re
from collections import Counter
from time import monotonic

from starlette.routing import compile_path

from ..http.errors import ApiError, HungUpError
from .reply_schemas import BY_ROUTE

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10.0
OTHER_ROUTE = "other"
# A request may be refused before the router sees it, so its route is found here.
_ROUTES = [path for _, path in BY_ROUTE]
_ROUTES += ["/v1/models", "/v1/models/{name:path}", "/v1/defaults", "/health", "/metrics"]
_PATTERNS = {label: pattern for pattern, label, _ in map(compile_path, _ROUTES)}


class Refusals:
    """It keeps and logs none of a client's text: no path, no message and no key inside a field."""

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, int]]()  # by route and status
        self._next_log_time: dict[tuple[str, int], float] = {}

    def record(self, path: str, error: ApiError) -> None:
        if isinstance(error, HungUpError):  # nobody was refused
            return
        routes = (route for route, pattern in _PATTERNS.items() if pattern.match(path))
        key = next(routes, OTHER_ROUTE), error.status
        self.counts[key] += 1
        if (now := monotonic()) < self._next_log_time.get(key, now):
            return
        self._next_log_time[key] = now + LOG_INTERVAL_SECONDS
        field = re.match(r"[a-z_]{1,40}(\[\d+])?(?=[.\[]|$)", error.field or "")
        causes = f", code {error.code}" * bool(error.code) + (
            f", field {field[0]}" if field else ""
        )
        logger.warning(
            "Refused a request: route %s, status %d%s (%d so far)", *key, causes, self.counts[key]
        )
