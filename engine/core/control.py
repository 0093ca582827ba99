"""Changes a running engine between steps: its weights, its adapters, and whether it runs."""

import logging
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, assert_never

from ...sampling.errors import InvalidRequestError, invalid
from ..client import Sink, settle
from ..distributed.devices import is_out_of_memory
from ..errors import EngineUnavailableError, GenerationError, StartupError, first_line
from ..loader.updates import WeightSource
from ..messages import (
    AbortRequests,
    EngineRequest,
    LoadLora,
    Operation,
    Pause,
    PauseMode,
    RequestId,
    ResetPrefixCache,
    Resume,
    Sleep,
    UnloadLora,
    UpdateWeights,
    WakeUp,
)
from .step import EngineCore

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class PendingOperation:
    message: Operation
    answer: Future[Any]
    opened: Any = None  # the checked weights or adapter that the message names

    @property
    def is_opening(self) -> bool:
        return isinstance(self.message, UpdateWeights | LoadLora) and self.opened is None


class Controller:
    """Requests and operations take effect in the order in which they came.

    So while an operation waits for earlier requests to finish, later ones are held back here.
    Only the engine's thread may call it.
    """

    def __init__(self, core: EngineCore, deliver: Sink) -> None:
        self._core, self._stats, self._deliver = core, core.stats, deliver
        self._queue: dict[object, EngineRequest | PendingOperation] = {}  # by id, or by itself
        self._updates = 0

    @property
    def can_step(self) -> bool:
        return self._core.busy and not (self._stats.paused or self._stats.refusal)

    def add(self, request: EngineRequest) -> None:
        if self._queue:
            self._queue[request.id] = request
            self._core.held_back += request.params.n
        elif refusal := self._stats.refusal:  # it was accepted before that was known
            self._core.refuse(request, EngineUnavailableError(refusal))
        else:
            self._core.add(request)

    def abort(self, request_id: RequestId) -> None:
        if request := self._take_request(request_id):
            self._stats.finished["abort"] += request.params.n
        self._core.abort(request_id)

    def end(self, message: AbortRequests) -> int:
        """It waits for no operation, so it can cut short the requests that one waits for."""
        held = [each.id for each in self._queue.values() if isinstance(each, EngineRequest)]
        ids = {*self._core.unfinished_ids, *held}
        ids &= ids if message.request_ids is None else set(message.request_ids)
        for request in filter(None, map(self._take_request, ids)):
            self._core.refuse(request)
        self._core.end(ids)
        return len(ids)

    def enqueue(self, operation: PendingOperation) -> None:
        self._queue[operation] = operation

    @property
    def has_due_operation(self) -> bool:
        if not isinstance(first := next(iter(self._queue.values()), None), PendingOperation):
            return False
        # Requests that are stopped already cannot finish, so they are kept.
        waits = getattr(first.message, "mode", None) == "wait" and self.can_step
        return first.answer.done() or not (waits or first.is_opening)

    def run_due_operation(self) -> None:
        operation, *later = self._queue.values()
        assert isinstance(operation, PendingOperation)
        self._queue, self._core.held_back = {}, 0
        if not (answer := operation.answer).done() and answer.set_running_or_notify_cancel():
            try:
                result = self._run(operation.message, operation.opened)
            except (InvalidRequestError, GenerationError) as error:
                result = error.with_traceback(None)
            self._core.flush(self._deliver)
            settle(answer, result)
        for each in later:
            if isinstance(each, EngineRequest):
                self.add(each)
            else:
                self.enqueue(each)

    def _take_request(self, request_id: RequestId) -> EngineRequest | None:
        if not isinstance(request := self._queue.pop(request_id, None), EngineRequest):
            return None
        self._core.held_back -= request.params.n
        return request

    def _run(self, message: Operation, opened: Any) -> Any:
        core, stats = self._core, self._stats
        match message:
            case UpdateWeights():
                self._update(message, opened)
                return stats.weight_version
            case Pause(mode):
                self._stop_requests(mode)
                stats.paused = True
            case Resume():
                stats.paused = False
            case Sleep(level, mode):
                self._stop_requests(mode)
                stats.sleeping = True
                stats.has_weights &= level != 2
                core.reset_prefix_cache()
                core.runner.sleep(drop_weights=level == 2)
            case WakeUp():
                if stats.sleeping and (error := core.runner.wake_up()):
                    raise GenerationError(f"the cache cannot be allocated: {first_line(error)}")
                stats.sleeping = False
            case ResetPrefixCache():
                core.reset_prefix_cache()
            case LoadLora(name, _, replace):
                if name in core.adapters and not replace:
                    raise invalid("name", f" {name!r} is loaded already; unload it first")
                core.adapters[name] = opened
            case UnloadLora(name):
                if core.adapters.pop(name, None) is None:
                    raise invalid("name", f" {name!r} is not loaded")
            case _:
                assert_never(message)
        stats.adapters = tuple(core.adapters)

    def _stop_requests(self, mode: PauseMode) -> None:
        self._core.suspend()
        if mode == "abort":
            self._core.end(self._core.unfinished_ids)
        self._core.flush(self._deliver)

    def _update(self, message: UpdateWeights, source: WeightSource) -> None:
        core, stats, started = self._core, self._stats, time.monotonic()
        scheduler = core.scheduler
        core.runner.check_weights(source)
        self._stop_requests(message.mode)
        core.reset_prefix_cache()
        scheduler.adapter_slots.clear()
        try:
            core.runner.load_weights()
        except Exception as error:
            expected = isinstance(error, StartupError) or is_out_of_memory(error)
            logger.error("The weight update failed: %s", first_line(error), exc_info=not expected)
            stats.has_weights, stats.update_failed = False, True
            core.end(core.unfinished_ids, EngineUnavailableError(stats.refusal))
            # The cause may hold a path, so only the caller is told it.
            raise GenerationError(f"{stats.refusal} ({first_line(error)})") from None
        if scheduler.default_adapter and not source.adapter:
            logger.warning("The model had an adapter. The update has none, so none applies now.")
        scheduler.default_adapter = source.adapter
        for sequence in scheduler.waiting:
            sequence.restart_prompt_logprobs()
        self._updates += 1
        stats.weight_version = self._updates if message.version is None else message.version
        stats.has_weights, stats.update_failed = True, False
        logger.info(
            "Weights updated to version %r in %.2f s",
            *(stats.weight_version, time.monotonic() - started),
        )
