"""The routes of --enable-admin-routes, and adapters over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

from tests.adapters import save_adapter
from tests.engine.helpers import run_in_process, wait_until
from tests.engine.live.conftest import trained
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.server.scripted import ScriptedEngine
from tokenloom.engine.runner import weight_updates
from tokenloom.server.routes import admin

KEY = "none"  # what the test clients send
PROMPT = [70, 80, 90, 100, 110]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "the fox"}], "max_tokens": 3}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"model": "m", "prompt": PROMPT, "max_tokens": 3},
    "/v1/messages": CHAT,
    "/v1/responses": {"model": "m", "input": "the fox", "max_output_tokens": 3},
    "/generate": {"input_ids": PROMPT, "max_tokens": 3},
}
ROUTES = [(method, route.path) for route in admin.router.routes for method in route.methods]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("admin")


@pytest.fixture(scope="module")
def references(byte_reference, folder):
    adapters = {name: save_adapter(byte_reference, folder / name, ord(name)) for name in "ab"}
    return adapters | {"m": byte_reference, "new": trained(byte_reference, folder / "new")}


@pytest.fixture(scope="module")
def running(byte_model, folder, references):
    flags = "--enable-admin-routes", "--api-key", KEY, "--lora-modules", f"a={folder / 'a'}"
    with hosting(byte_model, folder, *SMALL_FLAGS, *flags) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture
def served(running, byte_model):
    for path in "/resume", "/wake_up":
        post(running, path)
    post(running, "/update_weights_from_disk", model_path=str(byte_model), weight_version="old")
    return running


def post(server, path, status=200, **body):
    reply = server.http.post(path, json=body or None)
    assert reply.status_code == status, reply.text
    return reply.json()


def check_served(server, reference, **fields):
    body = BODIES["/generate"] | {"temperature": 0, "return_logprob": True} | fields
    reply = post(server, "/generate", **body)
    ids, found = reply["output_ids"], reply["meta_info"]["output_token_logprobs"]
    expected = reference.logprobs(PROMPT + ids)[len(PROMPT) - 1 : -1]
    np.testing.assert_allclose([logprob for logprob, _ in found], expected.max(axis=1), atol=2e-3)
    return reply


def versions_in(value):
    if isinstance(value, dict):
        own = [value["weight_version"]] if "weight_version" in value else []
        return own + versions_in(list(value.values()))
    return [found for each in value for found in versions_in(each)] if type(value) is list else []


def test_they_need_the_flag_and_the_key(served, byte_model, tmp_path):
    assert len(ROUTES) == 10
    with hosting("m", tmp_path, scripted=ScriptedEngine(byte_model)) as plain:
        for method, path in ROUTES:
            assert plain.http.request(method, path).status_code == 404
            assert served.http.request(method, path, headers={"x-api-key": "x"}).status_code == 401
    assert {path for _, path in ROUTES} <= served.http.get("/openapi.json").json()["paths"].keys()
    with pytest.raises(SystemExit, match="set --api-key"):
        run_in_process("serve", byte_model, "--enable-admin-routes", "--host=0.0.0.0", "--port=0")


def test_with_no_key_other_sites_are_refused(byte_model, tmp_path):
    flags = "--enable-admin-routes", "--allowed-origins", "https://ours.example"
    with hosting("m", tmp_path, *flags, scripted=ScriptedEngine(byte_model)) as server:
        for method, path in ROUTES:
            reply = server.http.request(method, path, headers={"origin": "https://other.example"})
            assert reply.status_code == 403
        for origin in "https://ours.example", str(server.http.base_url).rstrip("/"):
            assert server.http.get("/is_sleeping", headers={"origin": origin}).status_code == 200


def test_every_protocol_reports_the_new_version(served, folder, references):
    compiled = served.metric("tokenloom:compilations_total")
    done = post(served, "/update_weights_from_disk", model_path=str(folder / "new"))
    assert done["success"]
    check_served(served, references["new"])
    for path, body in BODIES.items():
        assert set(versions_in(post(served, path, **body))) == {done["weight_version"]}
        lines = served.http.post(path, json=body | {"stream": True}).text.splitlines()
        frames = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert set(versions_in(frames)) == {done["weight_version"]}
    assert served.metric("tokenloom:compilations_total") == compiled


def test_bad_input_is_a_400_that_names_its_field(served, piece_model, references):
    for path, body, field in [
        ("/update_weights_from_disk", {"model_path": str(piece_model)}, "model_path"),
        ("/update_weights_from_disk", {"model_path": ""}, "model_path"),
        ("/update_weights_from_disk", {"mode": "keep"}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "x", "weight_version": -1}, "weight_version"),
        ("/generate", {"text": ["a", "b"], "lora_path": ["a"]}, "lora_path"),
        ("/generate", {"text": ["a", "b"], "rid": ["a"]}, "rid"),
        ("/pause?mode=retract", {}, "mode"),
        ("/pause", {"mode": "retract"}, "mode"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=all", {}, "tags"),
        ("/abort_request", {"rid": ""}, "rid"),
        ("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(piece_model)}, "lora_path"),
        ("/v1/load_lora_adapter", {"lora_name": "m", "lora_path": "/x"}, "lora_name"),
    ]:
        assert post(served, path, 400, **body)["error"]["param"] == field
    assert check_served(served, references["m"])["meta_info"]["weight_version"] == "old"


def test_requests_queue_during_a_pause_and_can_be_aborted(served, references):
    assert post(served, "/pause?mode=keep")["status"] == "paused"
    with ThreadPoolExecutor(len(BODIES) + 2) as pool:
        kept = pool.submit(check_served, served, references["m"])
        named = pool.submit(post, served, "/generate", **BODIES["/generate"], rid="mine")
        others = {
            path: pool.submit(served.http.post, path, json=body, headers={"x-request-id": "all"})
            for path, body in BODIES.items()
        }
        wait_until(lambda: served.metric("vllm:num_requests_waiting") == len(BODIES) + 2)
        for rid, count in ("nobody", 0), ("mine", 1), ("all", len(BODIES)):
            assert post(served, "/abort_request", rid=rid)["aborted"] == count
        meta = named.result()["meta_info"]
        assert (meta["id"], meta["finish_reason"]) == ("mine", {"type": "abort"})
        replies = {path: reply.result().json() for path, reply in others.items()}
        assert not kept.done()
        post(served, "/resume")
        kept.result()
    for path in "/v1/chat/completions", "/v1/completions":
        assert replies[path]["choices"][0]["finish_reason"] == "abort"
    for path, key, ending in (
        ("/v1/messages", "stop_reason", "max_tokens"),
        ("/v1/responses", "status", "incomplete"),
    ):
        assert (replies[path][key], replies[path]["finish_reason"]) == (ending, "abort")


def test_sleep_as_vllms_scripts_call_it(served, folder, references):
    def is_sleeping():
        assert served.http.get("/health").status_code == 200
        return served.http.get("/is_sleeping").json()["is_sleeping"]

    post(served, "/sleep?level=2")
    for path, body in BODIES.items():
        assert "asleep" in post(served, path, 503, **body, stream=True)["error"]["message"]
    post(served, "/wake_up?tags=weights")
    post(served, "/wake_up", tags=["weights"])
    post(served, "/update_weights_from_disk", model_path=str(folder / "new"))
    assert is_sleeping()
    post(served, "/wake_up?tags=kv_cache")
    assert not is_sleeping()
    cached = [check_served(served, references["new"])["meta_info"]["cached_tokens"]]
    cached.append(check_served(served, references["new"])["meta_info"]["cached_tokens"])
    post(served, "/reset_prefix_cache")
    cached.append(check_served(served, references["new"])["meta_info"]["cached_tokens"])
    post(served, "/pause?wait_for_inflight_requests=false&clear_cache=true")
    post(served, "/resume")
    cached.append(check_served(served, references["new"])["meta_info"]["cached_tokens"])
    assert cached == [0, 4, 0, 0]


def test_a_failed_update_is_unhealthy_until_a_whole_one(served, folder, references):
    update = "/update_weights_from_disk"
    with patch.object(weight_updates, "assemble_group", side_effect=MemoryError):
        assert (
            "midway"
            in post(served, update, 500, model_path=str(folder / "new"))["error"]["message"]
        )
    assert served.http.get("/health").status_code == 503
    post(served, "/generate", 503, **BODIES["/generate"])
    post(served, update, model_path=str(folder / "new"))
    assert served.http.get("/health").status_code == 200
    check_served(served, references["new"])


def test_adapters_are_listed_chosen_loaded_and_unloaded(served, folder, references):
    def listed():
        return {model.id: model.parent for model in served.client.models.list()}

    load = {"lora_name": "team/b", "lora_path": str(folder / "b")}
    assert listed() == {"m": None, "a": "m"}
    post(served, "/v1/load_lora_adapter", **load)
    assert listed() == {"m": None, "a": "m", "team/b": "m"}
    check_served(served, references["a"], model="a")
    check_served(served, references["b"], lora_path="team/b")
    post(served, "/generate", 404, **BODIES["/generate"], model="nope", lora_path="a")
    both = {"input_ids": [PROMPT] * 2, "max_tokens": 8, "temperature": 0, "n": 2}
    results = post(served, "/generate", **both, lora_path=["a", None], rid=[1, 2, "x", "y"])
    assert [each["meta_info"]["id"] for each in results] == ["1", "2", "x", "y"]
    for name, ids in zip("aamm", (each["output_ids"] for each in results), strict=True):
        assert ids == references[name].logprobs(PROMPT + ids)[4:-1].argmax(axis=1).tolist()
    for path in "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses":
        body = BODIES[path] | {"model": "a", "temperature": 0, "return_token_ids": True}
        reply = post(served, path, **body)
        ids = reply | reply.get("choices", [{}])[0]
        rows = references["a"].logprobs(ids["prompt_token_ids"] + ids["token_ids"])
        assert (reply["model"], ids["token_ids"]) == ("a", rows[-4:-1].argmax(axis=1).tolist())

    load["lora_path"] = str(folder / "a")
    assert post(served, "/v1/load_lora_adapter", 400, **load)["error"]["param"] == "lora_name"
    post(served, "/v1/load_lora_adapter", **load, load_inplace=True)
    check_served(served, references["a"], model="team/b")
    post(served, "/v1/unload_lora_adapter", lora_name="team/b")
    post(served, "/v1/unload_lora_adapter", 404, lora_name="team/b")
    post(served, "/generate", 404, **BODIES["/generate"], model="team/b")
    assert listed() == {"m": None, "a": "m"}
