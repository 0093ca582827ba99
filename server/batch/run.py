"""Keeps the engine full from the input file, and writes each row as it ends."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.hosts import die
from ..config import ServerConfig
from ..in_process import LocalRoutes
from .ledger import Ledger
from .tasks import Task, read_tasks

logger = logging.getLogger(__name__)


def run_batch(config: EngineConfig, flags: ServerConfig, source: Path, target: Path) -> None:
    """Both files are checked before the model loads. Raises `StartupError`."""
    if not source.is_file():
        raise StartupError(f"{source} is not a file; it is read twice, so it cannot be a pipe")
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise StartupError(f"{target} must be a file, and not the input")
    try:
        with closing(Ledger(target)) as ledger:
            counts = Counter(ledger.outcome(t.id) for t in read_tasks(source, flags.max_body_bytes))
            if counts["answer"] < ledger.answers:
                raise StartupError(
                    f"{target} has answers to requests that are not in {source}; choose another -o"
                )
            ledger.drop_cut_row()
            if counts[None]:
                tasks = (
                    t for t in read_tasks(source, flags.max_body_bytes) if not ledger.outcome(t.id)
                )
                with closing(LocalRoutes(config, flags)) as routes:
                    asyncio.run(_run_all(routes, tasks, ledger, counts))
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror}") from None
    logger.info("%s has %d answers and %d errors", target, counts["answer"], counts["error"])


async def _run_all(
    routes: LocalRoutes, tasks: Iterator[Task], ledger: Ledger, counts: Counter[str | None]
) -> None:
    async def work() -> None:
        for task in tasks:
            row = await _answer(routes, task)
            if failure := routes.engine.loop.failure:  # not the request's fault, so a rerun has it
                die(f"{failure}; run the same command to resume")
            ledger.write(row)
            counts["error" if row["error"] else "answer"] += 1
            bar.set_postfix(errors=counts["error"], refresh=False)
            bar.update()

    total = counts.total()
    with tqdm(total=total, initial=total - counts[None], unit="request", mininterval=1) as bar:
        # More than run at once, so that a slot never waits for a request to be prepared.
        await asyncio.gather(*(work() for _ in range(2 * routes.engine.limits.slots)))


async def _answer(routes: LocalRoutes, task: Task) -> dict[str, Any]:
    row = {"id": task.id, "custom_id": task.custom_id, "response": None, "error": None}
    if refusal := task.refusal:
        problem = {"code": refusal.code, "message": refusal.message, "param": refusal.field}
    else:
        while True:
            parts: list[bytes] = []
            status, headers = await routes.post(task.url, task.body, parts.append)
            if status != 429:
                break
            await asyncio.sleep(1)
        body = json.loads(b"".join(parts))
        row["response"] = {
            "status_code": status,
            "request_id": headers["x-request-id"],
            "body": body,
        }
        if ignored := headers.get("x-ignored-fields"):
            row["ignored_fields"] = ignored.split(", ")
        if status == 200:
            return row
        problem = body["error"]
    code = problem.get("code") or problem.get("type") or "invalid_request_error"
    error = {"code": code, "message": problem["message"], "param": problem.get("param")}
    return row | {"error": error | {"line": task.line}}
