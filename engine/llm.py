"""The blocking Python API."""

from queue import SimpleQueue

from .events import Params, Prompts, prepare_all, to_results
from .owner import EngineOwner
from .results import Result
from .scheduler.sequence import Event


class LLM(EngineOwner):
    """A model in this process. Calls from several threads share its batches."""

    def generate(self, prompts: Prompts, params: Params = None) -> list[Result]:
        """One result for each prompt (text or token ids), in order.

        `params` is one for all, or one for each; `None` means the defaults. Bad input raises
        `InvalidRequestError` before anything runs. A choice that fails later has the finish reason
        "error", and the others are unharmed.
        """
        requests = prepare_all(self._engine.intake, prompts, params)
        self._engine.intake.attach_grammars(requests)
        unfinished = sum(request.params.n for request in requests)
        mailbox: SimpleQueue[list[Event]] = SimpleQueue()
        events: list[Event] = []
        try:
            self._engine.loop.submit(requests, mailbox.put)
            while unfinished:
                events += (batch := mailbox.get())
                unfinished -= sum(event.finish_reason is not None for event in batch)
        finally:
            if unfinished:
                self._engine.loop.cancel(requests)
        return to_results(requests, events)
