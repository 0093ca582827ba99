"""Keeps the engine full from the input file, and writes each row as it ends."""

import asyncio
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ...engine.config import EngineConfig
from ...engine.distributed.multihost import exit_now
from ...engine.errors import StartupError
from ..config import ReplicaConfig, ServerConfig
from ..http.errors import error_body
from ..launch.in_process import LocalRoutes
from .ledger import Ledger
from .tasks import Task, read_tasks

logger = logging.getLogger(__name__)

MOST_DEATHS, RESTART_SECONDS = 3, 1800


def run_batch(
    config: EngineConfig,
    flags: ServerConfig,
    source: Path,
    target: Path,
    replicas: ReplicaConfig | None = None,
) -> None:
    """Both files are checked before the model loads. Raises `StartupError`."""
    if not source.is_file():
        raise StartupError(f"{source} is not a file; it is read twice, so it cannot be a pipe")
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise StartupError(f"{target} must be a file, and not the input")
    tasks = partial(read_tasks, source, flags.max_body_bytes)
    try:
        with ExitStack() as stack:
            ledger = stack.enter_context(closing(Ledger(target, _weights(config))))
            counts = Counter(
                "bad" if task.refusal else "kept" if ledger.has_answer(task.id) else "to run"
                for task in tasks()
            )
            if counts["kept"] < ledger.kept:
                raise StartupError(
                    f"{target} has answers to requests that are not in {source}; choose another -o"
                )
            if ledger.kept:
                logger.info("Keeping the %d answers in %s", ledger.kept, target)
            routes = None
            if counts["to run"]:
                routes = stack.enter_context(closing(LocalRoutes(config, flags, replicas)))
            ledger.keep_only_answers()
            progress = stack.enter_context(closing(_Progress(ledger, counts.total())))
            left = (task for task in tasks() if not ledger.has_answer(task.id))
            if routes:
                asyncio.run(_run_all(routes, left, progress, config.seed))
            else:
                for task in left:
                    progress.record(_row(task))
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror}") from None
    answers = counts.total() - progress.errors
    logger.info("%s has %d answers and %d errors", target, answers, progress.errors)
    if first := progress.first_error:
        logger.warning("The first error is on line %d: %s", first["line"], first["message"])


def _weights(config: EngineConfig) -> str:
    """Names the model and the flags that change its weights, so a rerun can compare them."""
    words = [os.path.realpath(config.model) if os.path.exists(config.model) else config.model]
    if config.revision:
        words.append(f"--revision {config.revision}")
    if config.quantization:
        words.append(f"--quantization {config.quantization}")
    if config.hf_overrides:
        words.append(f"--hf-overrides {config.hf_overrides}")
    if config.load_format == "dummy":
        words.append("--load-format dummy")
    return " ".join(words)


class _Progress:
    def __init__(self, ledger: Ledger, total: int) -> None:
        self._ledger = ledger
        self._bar = tqdm(total=total, initial=ledger.kept, unit="request", mininterval=1)
        self.errors = 0
        self.first_error: dict[str, Any] | None = None  # in the input's order

    def record(self, row: dict[str, Any]) -> None:
        self._ledger.write(row)
        if error := row["error"]:
            self.errors += 1
            self.first_error = min(self.first_error or error, error, key=itemgetter("line"))
            self._bar.set_postfix(errors=self.errors, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


async def _run_all(
    routes: LocalRoutes, tasks: Iterator[Task], progress: _Progress, seed: int | None
) -> None:
    async def work() -> None:
        for task in tasks:
            row = _row(task) if task.refusal else await _answer(routes, task, seed)
            if failure := routes.client.stats().failure:  # every later request would fail too
                exit_now(f"{failure}; run the same command to resume")
            progress.record(row)

    # There are more workers than slots, so that no slot waits for a request to be prepared.
    await asyncio.gather(*(work() for _ in range(2 * routes.client.info().max_num_seqs)))


async def _answer(routes: LocalRoutes, task: Task, seed: int | None) -> dict[str, Any]:
    deaths = 0
    while True:
        parts: list[bytes] = []
        status, headers = await routes.post(task.url, task.body_to_send(seed), parts.append)
        # A request is sent again after its replica's death, unless it seems to be the cause.
        died = status == 503 and len(routes.client.stats().replicas) > 1
        if not (status == 429 or (died and (deaths := deaths + 1) < MOST_DEATHS)):
            break
        for _ in range(RESTART_SECONDS):
            await asyncio.sleep(1)
            if not died or any(replica.ready for replica in routes.client.stats().replicas):
                break
        else:
            exit_now("no replica has restarted; run the same command to resume")
    body = json.loads(b"".join(parts))
    row = _row(task, None if status == 200 else body["error"])
    row["response"] = {"status_code": status, "request_id": headers["x-request-id"], "body": body}
    if ignored := headers.get("x-ignored-fields"):
        row["ignored_fields"] = ignored.split(", ")
    return row


def _row(task: Task, problem: dict[str, Any] | None = None) -> dict[str, Any]:
    """`problem` is an error in the shape of any protocol."""
    row = {"id": task.id, "custom_id": task.custom_id, "response": None, "error": None}
    if problem := error_body(task.refusal)["error"] if task.refusal else problem:
        row["error"] = {
            "code": problem.get("code") or problem["type"],
            "message": problem["message"],
            "param": problem.get("param"),
            "line": task.line,
        }
    return row
