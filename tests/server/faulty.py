"""`tokenloom`, with faults that a request sets off by its seed."""

import threading

from tokenloom.engine.request import Generation
from tokenloom.engine.runner.model_runner import Runner
from tokenloom.engine.tokenizer.detokenizer import TextStream
from tokenloom.sampling.grammar.compiler import GrammarCompiler
from tokenloom.sampling.grammar.matcher import Guide
from tokenloom.server import cli
from tokenloom.server.http import responses as replies
from tokenloom.server.launch import http_server as lifecycle
from tokenloom.server.routes.openai.completions import CompletionWriter

STEP_FAILS, STEP_STALLS, NO_RECORD, NO_TEXT, NO_MASK, NO_REPLY = range(9001, 9007)
NO_GRAMMAR = "unlucky"  # a regex
CAUSE = "/secret/path\n00:00:00 INFO forged"


def fail(*_, **__):
    raise OSError(CAUSE)


class BrokenText(TextStream):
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
    lifecycle.REPORT_SECONDS, replies.MAX_UNREAD_TOKENS = 1, 500

    @before(Runner, "forward")
    def _(runner, chunks):
        for generation, *_ in chunks:
            seed = generation.request.params.seed
            if seed == NO_TEXT:
                generation.text = BrokenText()
            elif seed == STEP_FAILS:
                fail()
            elif seed == STEP_STALLS:
                threading.Event().wait()

    before(Generation, "__init__")(lambda _, r, i: r.params.seed == NO_RECORD and fail())
    before(Guide, "_next_mask")(lambda g, _: g._recipe.params.seed == NO_MASK and fail())
    before(CompletionWriter, "content")(lambda w, *_: w.wire.seed == NO_REPLY and fail())
    before(GrammarCompiler, "_compile")(lambda _, e, s: e.key[1] == NO_GRAMMAR and fail())
    cli.main()
