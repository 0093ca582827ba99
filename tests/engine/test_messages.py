"""The boundary between the front end and a real engine."""

import asyncio
import pickle
import subprocess
import sys

import pytest

from tests.engine.helpers import greedy, wait_until
from tokenloom.engine import AsyncLLM
from tokenloom.engine.inputs.processor import InputProcessor
from tokenloom.sampling import InvalidRequestError, SamplingParams

PROMPT = "the quick brown fox"


def sent(message):
    return pickle.loads(pickle.dumps(message))


class Remote:
    """Passes only copies, as a client in another process would, and a choice's outputs at once."""

    def __init__(self, client):
        self._client, self.largest_output = client, 0

    def submit(self, requests, sink):
        held = {}

        def relay(outputs):
            for output in sent(outputs):
                (own := held.setdefault((output.request_id, output.choice), [])).append(output)
                if output.ending:
                    self.largest_output = max(self.largest_output, len(own))
                    sink(own)

        self._client.submit(sent(requests), relay)

    def call(self, message):
        return self._client.call(sent(message))

    def stats(self):
        return sent(self._client.stats())

    def info(self):
        return sent(self._client.info())


@pytest.fixture
def remote_llm(llm):
    """An `AsyncLLM` on the shared engine, through `Remote`."""
    remote = object.__new__(AsyncLLM)
    remote._client = Remote(llm._client)
    remote._inputs = InputProcessor(remote._client, llm._engine.tokenizer)
    return remote


@pytest.mark.parametrize(
    "params",
    [
        greedy(prompt_logprobs=2, bad_words=["fox"], stop=["zz"]),
        SamplingParams(seed=1, n=2, max_tokens=30, structured_outputs={"regex": "[a-c]{9}"}),
        greedy(allowed_token_ids=[66], bad_words=["aaa"]),
    ],
    ids=["logprobs", "grammar", "error"],
)
def test_pickled_messages_give_the_same_results(llm, remote_llm, params):
    (expected,), (found,) = (
        llm.generate(PROMPT, params),
        asyncio.run(remote_llm.generate(PROMPT, params)),
    )
    assert (found.choices, found.prompt_logprobs) == (expected.choices, expected.prompt_logprobs)
    assert sent(llm._client.stats()) == llm._client.stats()


def test_outputs_that_come_together_stream_as_a_delta_for_each(llm, remote_llm):
    async def stream():
        return [delta async for delta in remote_llm.stream(PROMPT, greedy(12))]

    (choice,), deltas = llm.generate(PROMPT, greedy(12))[0].choices, asyncio.run(stream())
    assert remote_llm._client.largest_output == 12
    assert [delta.token_ids for delta in deltas] == [[token] for token in choice.token_ids]
    assert [delta.logprobs for delta in deltas] == [[entry] for entry in choice.logprobs]
    assert [delta.finish_reason for delta in deltas] == [None] * 11 + ["length"]
    assert "".join(delta.text for delta in deltas) == choice.text


def test_an_abort_ends_one_request_and_stats_are_a_copy(llm):
    client, outputs = llm._client, []
    before = client.stats()
    aborted, kept = llm._prepare([PROMPT] * 2, [greedy(400, n=2), greedy(5)])
    client.submit([aborted, kept], outputs.extend)
    client.abort([aborted.id, -1])
    wait_until(lambda: client.stats().finished["abort"] == before.finished["abort"] + 2)
    wait_until(lambda: not client.stats().unfinished_choices)
    assert [output.request_id for output in outputs if output.ending] == [kept.id]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"allowed_token_ids": [5], "logit_bias": {5: -100}}, "allowed_token_ids"),
        ({"allowed_token_ids": [66], "bad_words": ["a"]}, "allowed_token_ids"),
        ({"allowed_token_ids": [0], "min_tokens": 1}, "allowed_token_ids"),
    ],
)
def test_options_that_leave_no_token_are_refused_before_anything_runs(
    llm, remote_llm, options, field
):
    params, before = SamplingParams(**options), llm._client.stats().prompt_tokens

    async def first_delta():
        return await anext(remote_llm.stream(PROMPT, params))

    for call in (
        lambda: llm.generate([PROMPT] * 2, [None, params]),
        lambda: asyncio.run(remote_llm.generate(PROMPT, params)),
        lambda: asyncio.run(first_delta()),
    ):
        with pytest.raises(InvalidRequestError, match="no token is left") as refusal:
            call()
        assert refusal.value.field == field
    assert llm._client.stats().prompt_tokens == before


def test_the_front_end_and_the_scheduler_import_with_jax_absent():
    script = """
import sys
sys.modules.update(jax=None, jaxlib=None, flax=None)
from tokenloom.sampling import SamplingParams
import tokenloom.engine.chat.renderer, tokenloom.engine.chat.turn, tokenloom.engine.inputs.processor
import tokenloom.engine.messages, tokenloom.engine.scheduler.scheduler, tokenloom.server.app.app
print(SamplingParams(stop="a").stop)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "('a',)\n"
