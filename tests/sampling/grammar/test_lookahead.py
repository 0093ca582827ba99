"""Masks at draft positions, against a matcher that is given no drafts."""

import itertools
import random

import numpy as np
import pytest

pytest.importorskip("xgrammar")

from tests.sampling.grammar.walks import END, PARAMS, PIECES, compiled
from tokenloom.sampling.grammar import matcher as matching
from tokenloom.sampling.grammar.matcher import GrammarMatcher
from tokenloom.sampling.params import ResolvedParams
from tokenloom.sampling.rows import PreparedParams

SET = {"type": "array", "uniqueItems": True, "minItems": 3}
CALL = {"begin": "a<", "schema": SET | {"items": {"enum": [1, 10, "a"]}}, "end": ">"}
GRAMMARS = {
    "escapes": ("json", {"type": "array", "items": {"type": "string", "maxLength": 3}}),
    "set of words": ("json", SET | {"items": {"enum": ["red", "re", 'a"', "語", "誤"]}}),
    "set of strings": ("json", SET | {"items": {"pattern": "^[ab]{0,2}$"}}),
    "set of sets": ("json", SET | {"items": {"items": {"type": "boolean"}, "uniqueItems": True}}),
    "dict": ("json", {"propertyNames": {"maxLength": 1}, "additionalProperties": {"const": 1}}),
    "regex": ("regex", "(a|語b?|한,)*"),
    "tags": ("structural_tag", {"structures": [CALL], "triggers": ["a<"]}),
}
WEIGHTS = np.ones(len(PIECES))
WEIGHTS[[*b'ab<,"\\\xed', *range(256, END)]] = 40


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(matching, "LOOKAHEAD_SECONDS", 60)
    monkeypatch.setattr(matching, "LOOKAHEAD_LIMIT_SECONDS", 60)


def ids(mask):
    return np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()


def observed(matcher):
    text = matcher.text(1000)
    return matcher.complete, text, [matcher.may_end_at(n) for n in range(len(text) + 4)]


def plain_walk(grammar, prepared, rng, start=(), length=24):
    """Goes on from `start` at random. Returns the tokens, and what holds before and after each."""
    matcher, tokens, states = GrammarMatcher(grammar, prepared), [], []
    while True:
        matcher.fill()
        assert matcher.error is None
        states.append((ids(matcher.mask), observed(matcher)))
        may_stop = matcher.complete and len(tokens) >= prepared.params.min_tokens
        ending = prepared.end_ids | (prepared.stop_ids if may_stop else set())
        going_on = [token for token in states[-1][0] if token not in ending]
        if len(tokens) >= length or not going_on:
            return tokens, states
        if len(tokens) < len(start):
            if (token := start[len(tokens)]) not in going_on:
                return tokens, states
        else:
            (token,) = rng.choices(going_on, WEIGHTS[going_on])
        tokens.append(token)
        matcher.advance(token)


@pytest.mark.parametrize("name", GRAMMARS)
def test_drafts_change_no_mask_and_no_ending(name):
    grammar, kept, dropped = compiled(*GRAMMARS[name]), 0, 0
    for seed in range(6):
        rng = random.Random(seed)
        params = ResolvedParams(
            stop=("b",) if seed % 3 else (),
            stop_token_ids=tuple(b"a,") if seed % 2 else (),
            min_tokens=rng.choice([0, 5, 12]),
        )
        prepared = PreparedParams(params, PARAMS.vocabulary)
        tokens, states = plain_walk(grammar, prepared, rng)
        matcher, at = GrammarMatcher(grammar, prepared), 0
        while at < len(tokens):
            verified = []
            for _ in range(rng.choice([0, 1, 1, 1, 2])):  # a second guess replaces the first
                right = tokens[: at + rng.randrange(5)]
                drafts = plain_walk(grammar, prepared, rng, right, len(right) + rng.randrange(4))[0]
                drafts += rng.choices([-1, END, END + 1, 2**31, *b'a,"]\0'], k=rng.randrange(3))
                valid, expected = plain_walk(grammar, prepared, rng, drafts, len(drafts))
                matcher.expect(drafts[at:])
                matcher.fill()
                assert [ids(mask) for mask in matcher.draft_masks] == [
                    mask for mask, _ in expected[at + 1 :]
                ]
                verified = valid[at:]
            if matcher.mask is None:
                matcher.fill()
                assert matcher.draft_masks == []
            assert (ids(matcher.mask), observed(matcher)) == states[at]
            for token, draft in zip(tokens[at:], [*verified, None], strict=False):
                matcher.advance(token)
                at += 1
                if token != draft:
                    assert observed(matcher)[1:] == states[at][1][1:]
                    dropped += draft is not None
                    break
                assert observed(matcher) == states[at][1]
                kept += 1
                if rng.random() < 0.1:  # the engine may verify fewer drafts than have masks
                    break
    assert kept > 5 and dropped > 0


def test_a_draft_that_finishes_an_escape_is_taken_back():
    grammar = compiled("json", {"type": "string", "maxLength": 2})
    prepared = PreparedParams(ResolvedParams(stop=("b",)), PARAMS.vocabulary)
    tokens, states = plain_walk(grammar, prepared, None, rb'"\n\t"', 6)
    matcher = GrammarMatcher(grammar, prepared)
    for at, token in enumerate(tokens):
        matcher.expect([*rb'r\r"'])
        matcher.fill()
        assert (ids(matcher.mask), observed(matcher)) == states[at]
        assert len(matcher.draft_masks) == [0, 4, 4, 1, 1, 0][at]
        matcher.advance(token)


def test_an_error_at_a_draft_counts_only_once_the_text_gets_there(monkeypatch):
    def next_mask(matcher, deadline, original=GrammarMatcher._next_mask):
        mask = original(matcher, deadline)
        if matcher.text(9) == "ab":
            raise ValueError("unlucky")
        return mask

    monkeypatch.setattr(GrammarMatcher, "_next_mask", next_mask)
    for second, error, allowed in [(b"c", "None", [*b"y"]), (b"b", "unlucky", [])]:
        matcher = GrammarMatcher(compiled("regex", "a(bx|cy)"), PARAMS)
        matcher.expect([*b"abx"])
        matcher.fill()
        assert (matcher.error, len(matcher.draft_masks)) == (None, 1)
        for token in b"a" + second:
            matcher.advance(token)
        for _ in range(2):
            matcher.expect([*b"x"])
            matcher.fill()
            assert (str(matcher.error), ids(matcher.mask)) == (error, allowed)
            assert matcher.draft_masks == []


def test_time_may_run_out_anywhere_in_a_drafts_mask(monkeypatch):
    grammar = compiled(*GRAMMARS["set of words"])
    prepared = PreparedParams(ResolvedParams(stop=("b",)), PARAMS.vocabulary)
    text = b'["red","re","a'
    _, states = plain_walk(grammar, prepared, None, text, len(text))
    ticks = itertools.count()
    monkeypatch.setattr(matching.time, "thread_time", lambda: next(ticks))
    monkeypatch.setattr(matching, "FILL_SECONDS", 1e9)
    monkeypatch.setattr(matching, "LOOKAHEAD_SECONDS", 1e9)
    counts = set()
    for limit in range(0, 60, 2):
        monkeypatch.setattr(matching, "LOOKAHEAD_LIMIT_SECONDS", limit)
        matcher = GrammarMatcher(grammar, prepared)
        for at, token in enumerate(text):
            matcher.expect([*text[at : at + 3]])
            matcher.fill()
            masks = [ids(mask) for mask in [matcher.mask, *matcher.draft_masks]]
            assert masks == [mask for mask, _ in states[at : at + len(masks)]]
            counts.add(len(matcher.draft_masks))
            matcher.advance(token)
    assert counts == {0, 1, 2, 3}
