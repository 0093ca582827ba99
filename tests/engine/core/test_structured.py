"""Grammars in the running engine, on random-weight models."""

import asyncio
import json
import random
import re
import select
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

pytest.importorskip("xgrammar")

import jsonschema

from tests.conftest import SMALL
from tests.engine.helpers import (
    assert_nothing_is_held,
    greedy,
    random_prompts,
    slow,
    tokens_of,
    wait_until,
)
from tests.schemas import random_schema, validator
from tokenloom.engine import AsyncLLM
from tokenloom.engine.distributed.compilations import compilation_count
from tokenloom.engine.messages import CompileGrammar
from tokenloom.sampling import InvalidRequestError, SamplingParams
from tokenloom.sampling.constraints import GrammarError, ReplyStructure
from tokenloom.sampling.grammar import compiler, matcher
from tokenloom.sampling.grammar.sandbox import Sandbox

PROMPT = "the quick brown fox"
PERSON = {
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"enum": [1, 22]}},
    "required": ["name", "age"],
}


def endless_to_compile(variant):
    steps = [{"multipleOf": step} for step in range(1001, 1999, 2)]
    return {"json": {"title": str(variant), "anyOf": steps}}


def guided(constraint, **options):
    return SamplingParams(structured_outputs=constraint, **{"seed": 0, "max_tokens": 200} | options)


def run(llm, constraint, **options):
    return llm.generate([PROMPT], guided(constraint, **options))[0].choices[0]


@pytest.mark.parametrize("model", ["llm", slow("piece_llm")])
def test_every_finished_reply_validates_under_random_schemas(model, request):
    llm = request.getfixturevalue(model)
    tokenizer = llm._engine.tokenizer
    closers = {t: 12 for t in range(tokenizer.size) if tokenizer.piece(t) in (b'"', b"]", b"}")}
    compiled = compilation_count()

    def finished_replies(seed):
        schema = random_schema(random.Random(f"{model}{seed}"))
        params = guided({"json": schema}, temperature=5, n=3, seed=seed, logit_bias=closers)
        try:
            (result,) = llm.generate([PROMPT], params)
        except InvalidRequestError:
            return 0
        assert {choice.finish_reason for choice in result.choices} <= {"stop", "length"}
        texts = [choice.text for choice in result.choices if choice.finish_reason == "stop"]
        for text in texts:
            validator(schema).validate(json.loads(text))
        return len(texts)

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(finished_replies, range(70))) > 80
    assert compilation_count() == compiled


def test_each_request_gets_its_own_grammar_and_plain_ones_none(llm):
    words = [f"word{number}" for number in range(12)]
    plain = tokens_of(llm.generate([PROMPT], greedy()))
    params = [each for word in words for each in (guided({"choice": [word]}, n=2), greedy())]
    results = llm.generate([PROMPT] * len(params), params)
    assert [[c.text for c in r.choices] for r in results[::2]] == [[word] * 2 for word in words]
    assert tokens_of(results[1::2]) == plain * 12


def test_preemption_changes_neither_guided_nor_plain_tokens(llm, cramped_llm):
    prompts = random_prompts(30, [20, 30, 25, 10, 35, 15])
    counting = guided({"regex": r"(a\d|b[xy]){20}"}, frequency_penalty=0.5, n=2, max_tokens=50)
    params = [counting, greedy(45)] * 3
    expected = [llm.generate([p], [each])[0] for p, each in zip(prompts, params, strict=True)]
    before = cramped_llm._client.stats().preemptions
    results = cramped_llm.generate(prompts, params)
    assert cramped_llm._client.stats().preemptions > before
    assert tokens_of(results) == tokens_of(expected)
    assert all(re.fullmatch(r"(a\d|b[xy]){20}", c.text) for r in results[::2] for c in r.choices)
    assert_nothing_is_held(cramped_llm)


def test_a_slot_is_clean_after_an_error(llm):
    plain = tokens_of(llm.generate([PROMPT] * 4, greedy()))
    (result,) = llm.generate([PROMPT], guided({"regex": "aab"}, allowed_token_ids=[66], n=4))
    for choice in result.choices:
        assert (choice.text, choice.finish_reason) == ("aa", "error")
        assert "structured_outputs, allowed_token_ids" in choice.error
    assert tokens_of(llm.generate([PROMPT] * 4, greedy())) == plain


def test_a_slot_is_clean_after_a_hang_up(byte_model, llm):
    async def main():
        async with AsyncLLM(byte_model, **SMALL) as engine:
            stream = engine.stream(PROMPT, guided({"regex": "a{300}"}, n=4, max_tokens=400))
            assert (await anext(stream)).text == "a"
            await stream.aclose()
            results = await engine.generate([PROMPT] * 4, greedy())
            assert engine._client.stats().finished["abort"] == 4
            return tokens_of(results)

    assert asyncio.run(main()) == tokens_of(llm.generate([PROMPT] * 4, greedy()))


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 150},
        {"ignore_eos": True},
        {"logit_bias": {0: -100}},
        {"logit_bias": {222: 100, 200: 100}},  # a space and a newline
        {"stop": ['"', "}", "age"]},
        {"stop_token_ids": [3, 94], "min_tokens": 5},  # a quote and a brace
        {"include_stop_str_in_output": True, "skip_special_tokens": False},
    ],
    ids=str,
)
def test_other_options_cannot_break_a_schema_or_keep_it_from_ending(llm, options):
    assert [llm._engine.tokenizer.piece(t) for t in (222, 200, 3, 94)] == [
        b" ",
        b"\n",
        b'"',
        b"}",
    ]
    choice = run(llm, {"json": PERSON}, **options)
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.text), PERSON)


def test_stops_apply_once_the_grammar_is_complete(llm):
    options = {"constraint": {"regex": "(a,){3}a(,a)*"}, "logit_bias": {0: -100}}
    assert run(llm, max_tokens=12, **options).text == "a," * 6
    for stop, reason in ({"stop": ","}, ","), ({"stop_token_ids": [13]}, 13):
        choice = run(llm, **options, **stop)
        assert (choice.text, choice.stop_reason) == ("a,a,a,a", reason)
    # Here the stop string starts inside a token.
    the = llm._engine.tokenizer.encode(" the")
    choice = run(llm, {"regex": " the the?"}, stop="e", logit_bias=dict.fromkeys(the, 100))
    assert (choice.text, choice.token_ids) == (" the th", the * 2)


def test_ebnf_and_structural_tags(llm):
    sums = 'root ::= "(" root "+" [0-9] ")" | [0-9]'
    assert re.fullmatch(r"(\(*)\d(\+\d\))*", run(llm, {"grammar": sums}).text)
    content = {"type": "json_schema", "json_schema": PERSON}
    tags = {"format": {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}}
    text = run(llm, {"structural_tag": tags}).text
    jsonschema.validate(json.loads(re.fullmatch("(?s)<f>(.*)</f>", text)[1]), PERSON)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= root"}, "no text"),
        ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "Nest"),
        ({"regex": "(" * 3500 + ")" * 3500}, "nested too deeply"),
        ({"structural_tag": {"format": {"type": "token", "token": 1}}}, "token"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_is_refused_with_its_cause(llm, constraint, cause):
    with pytest.raises(InvalidRequestError, match=f"structured_outputs.*{cause}"):
        run(llm, constraint)


def test_a_remote_reference_is_refused_and_never_fetched(llm):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        for schema in remote, {"enum": [1], "not": remote}:
            with pytest.raises(InvalidRequestError, match=r"\$ref"):
                run(llm, {"json": schema})
        assert not select.select([listener], [], [], 0)[0]


def test_slow_compiles_delay_no_other_request_and_stop_when_abandoned(llm):
    run(llm, {"choice": ["warm"]})
    grammars = llm._client._grammars
    constraints = (guided(endless_to_compile(n)).structured_outputs for n in range(20))
    slow = [llm._client.call(CompileGrammar(each)) for each in constraints]
    work = [entry.future for entry in list(grammars._cache.values())[-20:]]
    assert run(llm, {"choice": ["quick"]}).text == "quick"
    assert not any(future.done() for future in slow + work)
    for future in slow:
        future.cancel()
    wait_until(lambda: all(future.done() for future in work), seconds=30)


def test_a_grammar_that_left_the_cache_before_its_request_ran_still_holds(llm, monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 1)
    words = [f"evicted{number}" for number in range(4)]
    requests = [
        llm._inputs.compile_grammars(llm._prepare([PROMPT], guided({"choice": [word]})))[0]
        for word in words
    ]
    forks, outputs = [], []
    monkeypatch.setattr(Sandbox, "fork", forks.append)
    llm._client.submit(requests, outputs.extend)
    wait_until(lambda: sum(bool(output.ending) for output in outputs) == 4)
    assert [
        "".join(output.text for output in outputs if output.request_id == r.id) for r in requests
    ] == words
    assert forks == []


def test_a_request_can_be_aborted_while_its_evicted_grammar_is_rebuilt(llm, monkeypatch):
    (request,) = llm._inputs.compile_grammars(llm._prepare([PROMPT], guided({"regex": "ab"}, n=2)))
    never, outputs, before = Future(), [], llm._client.stats().finished["abort"]
    monkeypatch.setattr(compiler.GrammarCompiler, "compile", lambda *_: never)
    llm._client.submit([request], outputs.extend)
    assert llm.generate([PROMPT], greedy())[0].choices[0].finish_reason == "length"
    llm._client.abort([request.id])
    assert_nothing_is_held(llm)
    assert (never.cancelled(), outputs) == (True, [])
    assert llm._client.stats().finished["abort"] == before + 2


def test_a_compile_past_its_time_is_refused(llm, monkeypatch):
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 2)
    with pytest.raises(InvalidRequestError, match="more than 2 seconds"):
        run(llm, endless_to_compile(0))


@pytest.mark.parametrize("stop", [None, "aaaz", "a"])
def test_an_ambiguous_grammar_fails_its_request_once_a_token_takes_too_long(llm, monkeypatch, stop):
    monkeypatch.setattr(matcher, "FILL_SECONDS", 0.02)
    monkeypatch.setattr(matcher, "STOP_CHECK_SECONDS", 0.001)
    grammar = {"grammar": 'root ::= s "!"\ns ::= s s s | s s | "a"'}
    params = guided(grammar, allowed_token_ids=[66], max_tokens=490, stop=stop)
    failed, plain = llm.generate([PROMPT] * 2, [params, greedy()])
    assert "ambiguous" in failed.choices[0].error
    assert plain.choices[0].finish_reason == "length"


def test_a_slow_mask_delays_only_its_own_request_and_changes_no_token(llm, monkeypatch):
    slow, quick = guided({"regex": "s[a-z]{9}"}), guided({"regex": "q[a-z]{30}"})
    expected = tokens_of(llm.generate([PROMPT] * 3, [slow, quick, greedy()]))
    fill, stuck, released = matcher.GrammarMatcher.fill, threading.Event(), threading.Event()

    def sticking_fill(self):
        if self.text(1) == "s":
            stuck.set()
            assert released.wait(60)
        fill(self)

    monkeypatch.setattr(matcher.GrammarMatcher, "fill", sticking_fill)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.generate, [PROMPT], slow)
        assert stuck.wait(60)
        others = llm.generate([PROMPT] * 2, [quick, greedy()])
        assert not waiting.done()
        released.set()
        assert tokens_of(waiting.result() + others) == expected
    assert_nothing_is_held(llm)


def test_text_that_misses_its_schema_is_an_error_and_never_a_stop(llm, monkeypatch):
    monkeypatch.setattr(matcher.GrammarMatcher, "text", lambda *_: '{"name": "a", "age": 3}')
    choice = run(llm, {"json": PERSON})
    assert choice.finish_reason == "error"
    assert "#/properties/age/enum" in choice.error


def test_a_pattern_that_backtracks_for_ever_cannot_hang_validation(llm, monkeypatch):
    monkeypatch.setattr(compiler, "VALIDATE_SECONDS", 0.2)
    choice = run(
        llm,
        {"json": {"pattern": "^(?:(a+)+b|a{60})$"}},
        logit_bias={66: 50, 67: -100},
        max_tokens=70,
        bad_words=["a" * 61],
    )
    assert choice.finish_reason == "error"
    assert "validation" in choice.error
    assert run(llm, {"json": PERSON}).finish_reason == "stop"


def test_the_cache_is_bounded_and_survives_the_death_of_its_processes(monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 2)
    grammars = compiler.GrammarCompiler(lambda: [b"a", b"b"])

    def get(regex):
        return grammars.compile({"regex": regex}, ReplyStructure()).result()

    try:
        first, second = get("a"), get("b")
        assert get("a") is first
        parent = grammars._tools[1]._parent
        parent.kill()
        wait_until(lambda: parent.poll() is not None)
        with pytest.raises(GrammarError, match="no text"):
            get("c")
        wait_until(lambda: len(grammars._cache) == 2)
        assert get("a") is first
        assert get("b") is not second
    finally:
        grammars.close()
