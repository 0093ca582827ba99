"""An edited model folder and an override, as each route sees them."""

import json
import shutil

import pytest

from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.tiny import edit_json

FILE = {"temperature": 0.5, "top_k": 40, "min_p": 0.15, "repetition_penalty": 1.4}
FILE |= {"repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 0, "min_count": 9}}
OVERRIDE = {"temperature": 1.5, "top_p": 0.8, "frequency_penalty": -1.0, "presence_penalty": 2.0}
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
OFF |= {"frequency_penalty": 0, "presence_penalty": 0}
CHAT = {"messages": [{"role": "user", "content": "one two"}]}
LIMITED = {"max_tokens": 60, "return_token_ids": True}
ROUTES = {
    "/v1/completions": {"prompt": "one two"} | LIMITED,
    "/v1/chat/completions": CHAT | LIMITED,
    "/v1/messages": CHAT | LIMITED,
    "/v1/responses": {"input": "one two", "max_output_tokens": 60, "return_token_ids": True},
    "/generate": {"prompt": "one two", "max_tokens": 60},
}


@pytest.fixture(scope="module")
def edited(piece_model, tmp_path_factory):
    folder = shutil.copytree(piece_model, tmp_path_factory.mktemp("edited") / "model")
    edit_json(folder / "generation_config.json", max_new_tokens=2, do_sample=False, **FILE)
    flag = f"--override-generation-config={json.dumps(OVERRIDE)}"
    with hosting(folder, folder, flag, *SMALL_FLAGS) as running:
        yield running


def post(server, route, **fields):
    reply = server.http.post(route, json={"seed": 1, "ignore_eos": True} | ROUTES[route] | fields)
    assert reply.status_code == 200, reply.text
    return reply


def only_choice(server, route, **fields):
    body = post(server, route, **fields).json()
    return body.get("choices", [body])[0]


def draws(server, route, **fields):
    choice = only_choice(server, route, **fields)
    return choice.get("token_ids") or choice["output_ids"]


@pytest.mark.parametrize("route", ROUTES)
def test_unset_fields_take_the_defaults_and_set_ones_do_not(edited, server, route):
    effective = FILE | OVERRIDE
    expected = draws(server, route, **effective)
    assert draws(edited, route) == draws(edited, route, **dict.fromkeys(effective)) == expected
    for key, off in OFF.items():
        without = draws(server, route, **effective | {key: off})
        assert draws(edited, route, **{key: off}) == without != expected, key


ENDINGS = {
    "/v1/messages": {"stop_reason": "max_tokens", "finish_reason": "repetition"},
    "/v1/responses": {"status": "incomplete", "finish_reason": "repetition"},
    "/generate": {"finish_reason": {"type": "repetition"}},
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_operators_repetition_detection_yields_to_the_requests(edited, server, route):
    def length(server, **fields):
        return len(draws(server, route, allowed_token_ids=[300], **fields))

    before = edited.metric("vllm:request_success_total", finished_reason="repetition")
    assert length(edited) == 9
    assert length(edited, repetition_detection={"max_pattern_size": 1, "min_count": 4}) == 4
    assert length(edited, repetition_detection={}) == length(server) == 60
    assert edited.metric("vllm:request_success_total", finished_reason="repetition") == before + 2
    choice = only_choice(edited, route, allowed_token_ids=[300])
    usual = {"finish_reason": "repetition", "stop_reason": "repetition_detected"}
    assert ENDINGS.get(route, usual).items() <= choice.get("meta_info", choice).items()


def test_the_defaults_and_their_sources_are_served_and_logged(edited):
    served = edited.http.get("/v1/defaults").json()
    for key, value in (FILE | OVERRIDE).items():
        source = "override" if key in OVERRIDE else "file"
        assert served[key] == {"value": value, "source": source}
        assert f"{key}: {json.dumps(value)} ({source})" in edited.log.read_text()
    assert served["max_new_tokens"] == {"value": None, "source": "built-in"}


@pytest.mark.parametrize("route", ROUTES)
def test_internal_and_undeclared_names_change_nothing(server, route):
    names = {"return_ppl": True, "with_cache": True, "migration_request": {"a": 1}}
    names |= {"output_logits": "all", "end_ids": [300], "usual_max_tokens": 1, "prompts": ["a"]}
    names |= {"options": {"temperature": 0}, "wire_names": {}, "slot": 2, "model_config": {}}
    names |= {"sampling_options": 1, "__class__": "a", "generation_config": "lmdeploy"}
    if route in ("/v1/responses", "/v1/messages"):
        names["stop_token_ids"] = draws(server, route)
    assert draws(server, route) == draws(server, route, **names)
    assert post(server, route, **names).headers["x-ignored-fields"] == ", ".join(names)
