"""An edited model folder and an override, as each route sees them."""

import json
import shutil

import pytest

from tests.server.process import SMALL_FLAGS, serving
from tests.tiny import edit_json

FILE = {"temperature": 0.5, "top_k": 40, "min_p": 0.02, "repetition_penalty": 1.4}
FILE |= {"repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 0, "min_count": 9}}
OVERRIDE = {"temperature": 1.5, "top_p": 0.9, "frequency_penalty": -0.4, "presence_penalty": 0.7}
OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
OFF |= {"frequency_penalty": 0, "presence_penalty": 0}
ROUTES = {
    "completions": {"prompt": "one two", "logprobs": 0},
    "chat/completions": {"messages": [{"role": "user", "content": "one two"}], "logprobs": True},
}


@pytest.fixture(scope="module")
def edited(piece_model, tmp_path_factory):
    folder = shutil.copytree(piece_model, tmp_path_factory.mktemp("edited") / "model")
    edit_json(folder / "generation_config.json", max_new_tokens=2, do_sample=False, **FILE)
    flag = f"--override-generation-config={json.dumps(OVERRIDE)}"
    with serving(folder, folder, flag, *SMALL_FLAGS) as running:
        yield running


def post(server, route, **fields):
    body = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    body |= {"logprobs_mode": "processed_logprobs"}
    reply = server.http.post(f"/v1/{route}", json=body | ROUTES[route] | fields)
    assert reply.status_code == 200, reply.text
    return reply


def draws(server, route, **fields):
    (choice,) = post(server, route, **fields).json()["choices"]
    scores = choice["logprobs"]
    values = scores.get("token_logprobs") or [entry["logprob"] for entry in scores["content"]]
    return pytest.approx([*choice["token_ids"], *values], abs=1e-3)


@pytest.mark.parametrize("route", ROUTES)
def test_unset_fields_take_the_defaults_and_set_ones_do_not(edited, server, route):
    effective = FILE | OVERRIDE
    expected = draws(server, route, **effective).expected
    assert expected == draws(edited, route)
    assert expected == draws(edited, route, **dict.fromkeys(effective))
    for key, off in OFF.items():
        without = draws(server, route, **effective | {key: off}).expected
        assert without == draws(edited, route, **{key: off})


@pytest.mark.parametrize("route", ROUTES)
def test_the_operators_repetition_detection_yields_to_the_requests(edited, server, route):
    def ending(server, **fields):
        (choice,) = post(server, route, allowed_token_ids=[300], **fields).json()["choices"]
        return len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"]

    before = edited.metric("vllm:request_success_total", finished_reason="repetition")
    assert ending(edited) == (9, "repetition", "repetition_detected")
    assert ending(edited, repetition_detection={"max_pattern_size": 1, "min_count": 4})[0] == 4
    assert ending(edited, repetition_detection={}) == ending(server) == (30, "length", None)
    assert edited.metric("vllm:request_success_total", finished_reason="repetition") == before + 2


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
    assert draws(server, route).expected == draws(server, route, **names)
    assert post(server, route, **names).headers["x-ignored-fields"] == ", ".join(names)
