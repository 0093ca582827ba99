"""`tokenloom`, with faults that a request sets off by its seed."""

import threading

from tokenloom.engine.runner.model_runner import ModelRunner
from tokenloom.engine.scheduler.sequence import Sequence
from tokenloom.engine.tokenizer.detokenizer import IncrementalDetokenizer
from tokenloom.sampling.grammar.compiler import GrammarCompiler
from tokenloom.sampling.grammar.matcher import GrammarMatcher
from tokenloom.server import cli
from tokenloom.server.http import responses
from tokenloom.server.launch import http_server
from tokenloom.server.routes.openai.completions import CompletionWriter

STEP_FAILS, STEP_STALLS, NO_RECORD, NO_TEXT, NO_MASK, NO_REPLY = range(9001, 9007)
NO_GRAMMAR = "unlucky"  # a regex
CAUSE = "/secret/path\n00:00:00 INFO forged"


def fail(*_, **__):
    raise OSError(CAUSE)


class BrokenText(IncrementalDetokenizer):
    add = fail


def before(owner, name):
    def install(fault):
        original = getattr(owner, name)

        def patched(*arguments):
            fault(*arguments)
            return original(*arguments)

        setattr(owner, name, patched)

    return install


if __name__ == "__main__":
    http_server.REPORT_SECONDS, responses.MAX_UNREAD_TOKENS = 1, 500

    @before(ModelRunner, "forward")
    def _(runner, chunks):
        for sequence, *_ in chunks:
            seed = sequence.request.params.seed
            if seed == NO_TEXT:
                sequence.detokenizer = BrokenText()
            elif seed == STEP_FAILS:
                fail()
            elif seed == STEP_STALLS:
                threading.Event().wait()

    before(Sequence, "__init__")(lambda _, r, *__: r.params.seed == NO_RECORD and fail())
    before(GrammarMatcher, "_next_mask")(lambda g, _: g._prepared.params.seed == NO_MASK and fail())
    before(CompletionWriter, "content")(lambda w, *_: w.wire.seed == NO_REPLY and fail())
    before(GrammarCompiler, "_compile")(lambda _, e, s: e.key[1] == NO_GRAMMAR and fail())
    cli.main()
