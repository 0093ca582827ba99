"""The wire formats, through the openai SDK with strict validation wherever its types allow."""

import json
import socket
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

from tests.engine.helpers import wait_until

MESSAGES = [{"role": "user", "content": "say hello"}]
PROMPT = "the quick brown fox jumps over the lazy dog"
ENDLESS = {"ignore_eos": True, "return_token_ids": True}


def chat(server, messages=MESSAGES, **arguments):
    arguments = {"max_tokens": 20, "seed": 0, "extra_body": ENDLESS} | arguments
    return server.client.chat.completions.create(model="m", messages=messages, **arguments)


def complete(server, prompt=PROMPT, **arguments):
    arguments = {"seed": 0, "extra_body": ENDLESS} | arguments
    return server.lenient.completions.create(model="m", prompt=prompt, **arguments)


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["m", "alias"]
    assert server.client.models.retrieve("alias").id == "alias"
    assert server.client.completions.create(model="alias", prompt="a").model == "alias"
    assert server.http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="other"):
        server.client.completions.create(model="other", prompt="a")


def test_a_chat_prompt_is_the_templates_with_one_bos(server, piece_reference):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [{"role": "developer", "content": "ten"}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "ten"}, {"role": "user", "content": "one\ntwo"}]
    reply = chat(server, sent, extra_body=ENDLESS | {"chat_template_kwargs": {"speaker": "ada"}})
    assert reply.prompt_token_ids == piece_reference.chat_ids(meant, speaker="ada")
    assert reply.prompt_token_ids.count(1) == 1
    assert chat(server, max_tokens=9, max_completion_tokens=3).usage.completion_tokens == 3


def test_a_chat_stream_joins_to_the_whole_reply(server):
    arguments = {"n": 2, "logprobs": True, "top_logprobs": 3, "stop": ["ee", "the d"]}
    whole = chat(server, **arguments)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **arguments)
    for choice in whole.choices:
        role, *own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert role.delta.role == "assistant"
        assert [len(c.token_ids) for c in own] == [1] * len(choice.token_ids)
        assert "".join(c.delta.content for c in own) == choice.message.content
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [entry for c in own for entry in c.logprobs.content]
        for entry, expected in zip(streamed, choice.logprobs.content, strict=True):
            assert (entry.token, len(entry.top_logprobs)) == (expected.token, 3)
            assert entry.logprob == pytest.approx(expected.logprob, abs=1e-4)
    prompt_tokens = len(whole.prompt_token_ids)
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.total_tokens == prompt_tokens + sum(len(c.token_ids) for c in whole.choices)
    assert last.usage.prompt_tokens_details.cached_tokens == (prompt_tokens - 1) // 4 * 4


def test_the_sdks_stream_helper_rebuilds_the_reply(server):
    arguments = {"model": "m", "messages": MESSAGES, "seed": 3, "logit_bias": {"2": 4}}
    arguments |= {"n": 3, "logprobs": True}

    def summary(reply):
        return [
            (c.message.role, c.message.content, [entry.token for entry in c.logprobs.content])
            for c in reply.choices
        ]

    with server.client.chat.completions.stream(**arguments) as stream:
        streamed = stream.get_final_completion()
    assert summary(streamed) == summary(server.client.chat.completions.create(**arguments))


def test_top_logprobs_zero_gives_the_chosen_token_alone(server):
    assert chat(server).choices[0].logprobs is None
    entries = chat(server, logprobs=True, top_logprobs=0).choices[0].logprobs.content
    assert [entry.top_logprobs for entry in entries] == [[]] * 20
    assert complete(server).choices[0].logprobs is None
    legacy = complete(server, logprobs=0).choices[0].logprobs
    pairs = zip(legacy.tokens, legacy.token_logprobs, strict=True)
    assert legacy.top_logprobs == [{token: value} for token, value in pairs]


def test_a_list_of_prompts_with_n_streams_as_it_comes_whole(server, piece_reference):
    prompts = ["one two", piece_reference.tokenizer.encode("three four")]
    arguments = {"n": 2, "echo": True, "logprobs": 1}
    whole, chunks = (
        complete(server, prompts, **arguments),
        list(complete(server, prompts, stream=True, **arguments)),
    )
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    assert whole.usage.completion_tokens == 4 * 16
    assert whole.choices[2].token_ids == complete(server, "three four").choices[0].token_ids
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [o for c in own for o in c.logprobs.text_offset] == choice.logprobs.text_offset


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_evals_expect(server, piece_reference, max_tokens):
    ids = piece_reference.tokenizer.encode(PROMPT)
    arguments = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "logit_bias": {"2": 100}}
    (choice,) = complete(server, extra_body={}, **arguments).choices
    scores, scored = choice.logprobs, ids[1:] + [2] * max_tokens  # the end token is listed
    assert choice.text == PROMPT
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    rows = piece_reference.logprobs(ids)[: len(scored)]
    np.testing.assert_allclose(scores.token_logprobs[1:], rows[range(len(rows)), scored], atol=2e-3)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, rows.max(axis=-1), atol=2e-3)
    for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[2 : len(ids)]:
        assert PROMPT.startswith(token, offset)


def test_prompt_logprobs_in_vllms_form(server, piece_reference):
    reply = chat(server, extra_body=ENDLESS | {"prompt_logprobs": 1})
    ids, (first, *rest) = reply.prompt_token_ids, reply.prompt_logprobs
    assert first is None
    for token, entries, row in zip(ids[1:], rest, piece_reference.logprobs(ids)[:-1], strict=True):
        assert entries[str(token)]["logprob"] == pytest.approx(row[token], abs=2e-3)
        assert entries[str(row.argmax())]["rank"] == 1


BAD_EVERYWHERE = [
    {"temperature": -1},
    {"temperature": "hot"},
    {"temperature": float("nan")},
    {"top_p": -0.1},
    {"top_k": 1.5},
    {"n": 10_000_000},
    {"seed": 2**63},
    {"max_tokens": 10**6},
    {"min_tokens": 600},
    {"stop": [5]},
    {"stop": "\ud83d"},
    {"stop_token_ids": [2**40]},
    {"allowed_token_ids": [-1]},
    {"allowed_token_ids": [7], "logit_bias": {"7": -100}},
    {"logit_bias": {"word": 1}},
    {"logprobs_mode": "other"},
    {"best_of": 2},
    {"typical_p": 0.5},
    {"use_beam_search": True},
    {"suffix": "end"},
    {"do_sample": False},
    {"stream_options": 1},
]
BAD_CHAT = [
    {"messages": []},
    {"messages": "hello"},
    {"messages": [{"role": "pirate", "content": "a"}]},
    {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
    {"messages": [{"role": "user", "content": "a" * 2000}]},
    {"top_logprobs": 21, "logprobs": True},
    {"top_logprobs": 2},
    {"max_completion_tokens": 0},
    {"chat_template_kwargs": {"chat_template": "other"}},
]
BAD_COMPLETION = [{"prompt": prompt} for prompt in ("", [], [[]], [-1], [2**40], None, [5] * 600)]
BAD_COMPLETION += [{"logprobs": 21}, {"logprobs": -1, "echo": True}]


@pytest.mark.parametrize(
    ("route", "fields"),
    [("chat/completions", fields) for fields in BAD_EVERYWHERE + BAD_CHAT]
    + [("completions", fields) for fields in BAD_EVERYWHERE + BAD_COMPLETION],
    ids=lambda value: ascii(value)[:50],
)
def test_bad_input_is_a_400_that_names_the_field_before_any_stream(server, route, fields):
    body = {"prompt": "a"} if route == "completions" else {"messages": MESSAGES}
    reply = server.http.post(
        f"/v1/{route}",
        content=json.dumps(body | {"stream": True} | fields),
        headers={"content-type": "application/json"},
    )
    error, field = reply.json()["error"], next(iter(fields))
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(field)
    assert field in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    reply = server.http.post(
        "/v1/completions", content=body, headers={"content-type": "application/json"}
    )
    assert reply.status_code == 400
    assert "body" in reply.json()["error"]["message"]


def test_an_error_in_a_list_of_prompts_says_which(server):
    with pytest.raises(openai.BadRequestError, match=r"prompt\[1\] is empty"):
        complete(server, ["a", ""])


def test_neutral_values_pass_and_unknown_fields_are_reported(server):
    body = {"prompt": "a", "typical_p": 1, "best_of": 1, "top_k": None, "made\r\nup": 1}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.status_code == 200
    assert reply.headers["x-ignored-fields"] == "typical_p, made__up"


def test_a_failure_in_mid_stream_is_an_error_event(server, piece_reference):
    (the,) = piece_reference.tokenizer.encode("the", add_special_tokens=False)
    stuck = {"allowed_token_ids": [the], "bad_words": ["the the"]}
    stream = chat(server, stream=True, extra_body=stuck)
    assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", " the"]
    with pytest.raises(openai.APIError, match="no token is left"):
        next(stream)
    with pytest.raises(openai.BadRequestError, match="no token is left"):
        chat(server, extra_body=stuck)


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_stops_the_work(server, stream):
    def aborted():
        return server.metric("vllm:request_success_total", finished_reason="abort")

    expected, before = complete(server).choices[0].token_ids, aborted()
    body = json.dumps({"prompt": PROMPT, "n": 100, "max_tokens": 400, "stream": stream} | ENDLESS)
    head = "POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("vllm:num_requests_waiting"))
    wait_until(lambda: not server.metric("vllm:num_requests_running"))
    assert aborted() - before > 80
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert complete(server).choices[0].token_ids == expected


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "e2e_request_latency_seconds_count"]
    before = [server.metric(f"vllm:{name}", model_name="m") for name in names]
    usage = complete(server).usage
    after = [server.metric(f"vllm:{name}") for name in names]
    assert np.subtract(after, before).tolist() == [usage.prompt_tokens, 16, 1, 15, 1]
