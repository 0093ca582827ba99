"""An `EngineClient` with no model, which replies with the text that a test gives it."""

import pickle
import struct
from concurrent.futures import Future

from tokenloom.engine.chat.formats import MARKERS
from tokenloom.engine.errors import EngineStoppedError
from tokenloom.engine.messages import (
    Ending,
    EngineInfo,
    EngineOutput,
    PrefillOutput,
    SamplingDefaults,
    Stop,
)
from tokenloom.engine.stats import EngineStats
from tokenloom.engine.tokenizer.tokenizer import Tokenizer
from tokenloom.sampling.constraints import GrammarSource
from tokenloom.sampling.rows import Vocabulary

CACHED_TOKENS = 2


def sent(message):
    """The message as another process would get it."""
    return pickle.loads(pickle.dumps(message))


def packed(logprob, alternatives=()):
    top = dict(alternatives).items()
    return struct.pack("f", logprob) + b"".join(struct.pack("if", *each) for each in top)


class ScriptedEngine:
    """Every choice recites `text`, `tokens_per_output` at a time. Token i has the logprob -i.

    With `ending` set to None it never finishes. With an exception, it fails with that.
    `text` may also be a function, which is given each request's prompt.
    """

    def __init__(self, model, chat_template=None, max_model_len=2048):
        self.max_model_len = max_model_len
        self.tokenizer = Tokenizer.load(model, chat_template, MARKERS)
        self._stats = EngineStats()
        self.script("hello")

    def script(self, text, tokens_per_output=1, ending="stop"):
        self._answer = text if callable(text) else None
        self.token_ids = [] if callable(text) else self.tokenizer.encode(text)
        self._size, self._ending = tokens_per_output, ending
        self.submitted, self.aborted = [], []

    @property
    def prompts(self):
        """The text of each prompt since the last `script`, with its special tokens."""
        return [self.tokenizer.backend.decode(request.prompt) for request in self.submitted]

    def submit(self, requests, sink):
        if self._stats.stop_reason:
            raise EngineStoppedError(self._stats.stop_reason)
        for request in sent(requests):
            self.submitted.append(request)
            if self._answer:
                prompt = self.tokenizer.backend.decode(request.prompt)
                self.token_ids = self.tokenizer.encode(self._answer(prompt))
            outputs = [
                o for choice in range(request.params.n) for o in self._reply(request, choice)
            ]
            prefill = PrefillOutput(min(CACHED_TOKENS, len(request.prompt)), None)
            outputs[0] = outputs[0]._replace(prefill=prefill)
            for start in range(0, len(outputs), self._size):
                sink(sent(outputs[start : start + self._size]))

    def abort(self, request_ids):
        self.aborted += sent(request_ids)

    def call(self, message):
        if isinstance(message := sent(message), Stop):
            self._stats.stop_reason = message.reason
        answer = Future()
        answer.set_result(None if isinstance(message, Stop) else GrammarSource("unused"))
        return answer

    def info(self):
        vocabulary = Vocabulary(self.tokenizer.size, self.tokenizer.size)
        sizes = {"max_model_len": self.max_model_len, "max_num_seqs": 4}
        return sent(EngineInfo(vocabulary=vocabulary, defaults=SamplingDefaults(), **sizes))

    def stats(self):
        return sent(self._stats)

    def _reply(self, request, choice):
        outputs, offset = [], 0
        for index, token in enumerate(self.token_ids[: request.max_tokens]):
            text = (piece := self.tokenizer.piece(token)).decode()
            logprobs = b"" if request.params.top_logprobs is None else packed(-index)
            outputs.append(EngineOutput(request.id, choice, token, text, piece, offset, logprobs))
            offset += len(text)
        if isinstance(self._ending, Exception):
            ending = Ending("error", error=self._ending)
            outputs.append(EngineOutput(request.id, choice, ending=ending))
        elif reason := self._ending if len(outputs) == len(self.token_ids) else "length":
            outputs[-1] = outputs[-1]._replace(ending=Ending(reason))
        return outputs
