"""Every option, sent by the openai SDK to a real server, checked against transformers."""

import numpy as np
import pytest

from tests.reference import processed_logprobs
from tokenloom.sampling import SamplingParams

MESSAGES = [{"role": "user", "content": "the quick brown fox"}]
STANDARD = {"temperature", "top_p", "seed", "n", "stop", "max_tokens", "logit_bias"}
STANDARD |= {"frequency_penalty", "presence_penalty"}
WORDS = list(range(261, 340))  # whole characters, unlike the fallback bytes


@pytest.fixture(params=["chat", "completions"])
def ask(request, server, piece_reference):
    """Asks either route for the same prompt, and returns (text, token ids, logprobs, choice)."""

    def send(**options):
        options = {"max_tokens": 16, "ignore_eos": True, "return_token_ids": True} | options
        arguments = {name: options.pop(name) for name in STANDARD & options.keys()}
        arguments |= {"model": "m", "extra_body": options}
        if request.param == "chat":
            reply = server.client.chat.completions.create(
                messages=MESSAGES, logprobs=True, **arguments
            )
            assert reply.prompt_token_ids == piece_reference.chat_ids(MESSAGES)
            return [
                (c.message.content, c.token_ids, [entry.logprob for entry in c.logprobs.content], c)
                for c in reply.choices
            ]
        prompt = piece_reference.chat_ids(MESSAGES)
        reply = server.client.completions.create(prompt=prompt, logprobs=0, **arguments)
        return [(c.text, c.token_ids, c.logprobs.token_logprobs, c) for c in reply.choices]

    return send


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"repetition_penalty": 2.0},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {"300": 5, "301": -100}},
        {"allowed_token_ids": [300, 301, 302]},
    ],
    ids=str,
)
def test_the_option_shapes_the_distribution(ask, piece_reference, option):
    ((_, tokens, logprobs, _),) = ask(seed=1, logprobs_mode="processed_logprobs", **option)
    prompt = piece_reference.chat_ids(MESSAGES)
    logits = piece_reference.logits(prompt + tokens)[len(prompt) - 1 :]
    unknown = range(len(piece_reference.tokenizer), logits.shape[1])

    def expected(params):
        return [
            processed_logprobs(logits[i], params, prompt, tokens[:i], unknown)[token]
            for i, token in enumerate(tokens)
        ]

    np.testing.assert_allclose(logprobs, expected(SamplingParams(**option)), atol=2e-3)
    assert not np.allclose(logprobs, expected(SamplingParams()), atol=1e-2)


def test_logprobs_are_raw_by_default(ask, piece_reference):
    ((_, tokens, logprobs, _),) = ask(temperature=0.3, top_k=3)
    prompt = piece_reference.chat_ids(MESSAGES)
    rows = piece_reference.logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(logprobs, rows[range(16), tokens], atol=2e-3)


def test_seed_and_n(ask):
    first, again, other = ([tuple(c[1]) for c in ask(seed=seed, n=3)] for seed in (0, 0, -1))
    assert first == again
    assert len({*first, *other}) == 6
    assert ask()[0][1] != ask()[0][1]


def test_stops(ask):
    options = {"seed": 2, "allowed_token_ids": WORDS}
    ((text, tokens, _, choice),) = ask(**options)
    assert (len(tokens), choice.finish_reason) == (16, "length")
    stop = text[10:17]
    ((cut, _, _, choice),) = ask(stop=[stop], **options)
    assert (cut, choice.finish_reason, choice.stop_reason) == (text[:10], "stop", stop)
    assert ask(stop=stop, include_stop_str_in_output=True, **options)[0][0] == text[:17]
    ((_, fewer, _, choice),) = ask(stop_token_ids=[tokens[4]], **options)
    assert (fewer, choice.stop_reason) == (tokens[: tokens.index(tokens[4]) + 1], tokens[4])


def test_end_tokens_min_tokens_and_special_tokens(ask):
    ((text, tokens, _, choice),) = ask(logit_bias={"2": 100}, ignore_eos=False)
    assert (text, tokens, choice.finish_reason) == ("", [2], "stop")
    assert ask(logit_bias={"2": 100}, ignore_eos=False, min_tokens=3)[0][1].index(2) == 3
    assert ask(logit_bias={"2": 100}, max_tokens=2)[0][:2] == ("", [2, 2])
    assert ask(logit_bias={"2": 100}, max_tokens=2, skip_special_tokens=False)[0][0] == "</s></s>"


def test_bad_words(ask, piece_reference):
    (the,) = piece_reference.tokenizer.encode("the", add_special_tokens=False)
    assert set(ask(logit_bias={str(the): 100})[0][1]) == {the}
    assert the not in ask(logit_bias={str(the): 100}, bad_words=["the"])[0][1]
