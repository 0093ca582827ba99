"""Counts the requests that ended in an error, and logs them at a bounded rate."""

import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from starlette.routing import compile_path

from ..http.errors import ApiError, HungUpError

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10.0
OTHER_ROUTE = "other"


class Refusals:
    """It keeps and logs none of a client's text: no path, no message and no key inside a field."""

    def __init__(self, list_routes: Callable[[], Iterable[str]]) -> None:
        self._list_routes = list_routes
        self.counts = Counter[tuple[str, int]]()  # by route and status
        self._next_log_time: dict[tuple[str, int], float] = {}

    @cached_property
    def _patterns(self) -> dict[str, re.Pattern[str]]:
        return {route: compile_path(route)[0] for route in self._list_routes()}

    def record(self, path: str, error: ApiError) -> None:
        if isinstance(error, HungUpError):  # nobody was refused
            return
        routes = (route for route, pattern in self._patterns.items() if pattern.match(path))
        key = next(routes, OTHER_ROUTE), error.status
        self.counts[key] += 1
        if (now := time.monotonic()) < self._next_log_time.get(key, now):
            return
        self._next_log_time[key] = now + LOG_INTERVAL_SECONDS
        field = re.match(r"[a-z_]{1,40}(\[\d+])?(?=[.\[]|$)", error.field or "")
        causes = f", code {error.code}" * bool(error.code) + (
            f", field {field[0]}" if field else ""
        )
        logger.warning(
            "Refused a request: route %s, status %d%s (%d so far)", *key, causes, self.counts[key]
        )
