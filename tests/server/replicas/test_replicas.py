"""A real server with two replicas. Its tests run in order, and the last one kills it."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.adapters import save_adapter
from tests.conftest import SMALL
from tests.engine.helpers import tokens_of, wait_until
from tests.engine.live.conftest import trained
from tests.server.process import COMMAND, SMALL_FLAGS, START_SECONDS, serving
from tests.server.routes.test_admin import check_served, post
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams

pytestmark = pytest.mark.slow

LONG = {"prompt": [5, 6], "max_tokens": 400, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def one_engine(byte_model):
    with LLM(byte_model, **SMALL, kv_cache_tokens=8192) as llm:
        yield llm


@pytest.fixture(scope="module")
def two(byte_model, byte_reference, folder):
    save_adapter(byte_reference, folder / "first")
    flags = "--data-parallel-size=2", "--enable-admin-routes", "--lora-modules", "first=first"
    model = shutil.copytree(byte_model, folder / "model")
    with serving(model, folder, *SMALL_FLAGS, *flags, "--kv-cache-tokens=4096") as server:
        yield server


def each(server, name):
    return [server.metric(f"tokenloom:replica_{name}", replica=index) for index in "01"]


def sent_since(server, before):
    return [now - then for now, then in zip(each(server, "requests_total"), before, strict=True)]


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for own in lists for child in own.read_text().split()]
    return children + [later for child in children for later in descendants(child)]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def restart(server, index):
    before = each(server, "restarts_total")[index]
    os.kill(server.replica_pid(index), signal.SIGKILL)
    wait_until(lambda: each(server, "restarts_total")[index] > before)
    ready = f"Replica {index} is ready"
    wait_until(lambda: server.log.read_text().count(ready) > before + 1, START_SECONDS)


def update(server, folder):
    return post(server, "/update_weights_from_disk", model_path=str(folder))["weight_version"]


def served_by(server, reference, **fields):
    """Checks a few replies, and returns how many each replica gave."""
    before = each(server, "requests_total")
    for salt in range(4):
        check_served(server, reference, cache_salt=f"{time.time()}-{salt}", **fields)
    return sent_since(server, before)


def routed_together(server, send, *columns):
    """Like `map`, but no request runs until all are routed.

    A replica whose core is busy with another test is rightly sent less. Here speed has no say.
    """
    total = sum(each(server, "requests_total")) + len(columns[0])
    with ThreadPoolExecutor(len(columns[0])) as pool:
        post(server, "/pause")
        try:
            replies = pool.map(send, *columns)
            wait_until(lambda: sum(each(server, "requests_total")) == total)
        finally:
            post(server, "/resume")
        return list(replies)


def test_two_replicas_give_one_engines_tokens_and_count_them_together(two, one_engine):
    options = [
        {"seed": 1, "n": 3, "top_p": 0.9, "frequency_penalty": 0.5},
        {"temperature": 0, "stop": ["e"]},
        {"seed": 2, "structured_outputs": {"regex": "[a-f]{12}"}},
    ] * 4
    prompts = [[10 + index] * (3 + 4 * index) for index in range(len(options))]

    def send(prompt, own):
        body = {"prompt": prompt, "max_tokens": 20, "return_token_ids": True} | own
        return [choice["token_ids"] for choice in post(two, "/v1/completions", **body)["choices"]]

    found = [ids for own in routed_together(two, send, prompts, options) for ids in own]
    params = [SamplingParams(max_tokens=20, **own) for own in options]
    assert found == tokens_of(one_engine.generate(prompts, params))
    assert min(each(two, "requests_total")) >= 3
    assert two.metric("vllm:generation_tokens_total") == sum(map(len, found))
    assert two.metric("vllm:time_to_first_token_seconds_count") == len(found)
    cores = [os.sched_getaffinity(two.replica_pid(index)) for index in (0, 1)]
    assert cores[0].isdisjoint(cores[1]) or len(os.sched_getaffinity(0)) == 1


def test_interleaved_conversations_keep_one_engines_prefix_hits(two, one_engine):
    def talk(ask, seed):
        rng, prompt, hits = random.Random(seed), [9] * 12, 0
        for _ in range(5):
            prompt = prompt + rng.choices(range(10, 300), k=rng.randint(6, 14))
            reply, cached = ask(prompt, rng.randint(2, 10))
            prompt, hits = prompt + reply, hits + cached
        return hits

    def ask_two(prompt, wanted):
        reply = post(two, "/generate", input_ids=prompt, max_tokens=wanted, temperature=0)
        return reply["output_ids"], reply["meta_info"]["cached_tokens"]

    def ask_one(prompt, wanted):
        (result,) = one_engine.generate([prompt], SamplingParams(max_tokens=wanted, temperature=0))
        return result.choices[0].token_ids, result.cached_tokens

    before = each(two, "requests_total")
    with ThreadPoolExecutor(24) as pool:
        of_two, of_one = (sum(pool.map(talk, [ask] * 48, range(48))) for ask in (ask_two, ask_one))
    print(f"prefix hits: {of_two} with two replicas, {of_one} with one")
    assert of_two >= 0.9 * of_one > 0
    assert min(sent_since(two, before)) > 0


def test_conversations_with_one_system_prompt_are_shared_evenly(two):
    def take_turn(prompt):
        body = {"input_ids": prompt, "max_tokens": 4, "temperature": 0}
        return prompt + post(two, "/generate", **body)["output_ids"]

    rng, prompts, before = random.Random(0), [[8] * 12] * 48, each(two, "requests_total")
    for _ in range(5):
        prompts = [prompt + rng.choices(range(10, 300), k=rng.randint(6, 14)) for prompt in prompts]
        prompts = routed_together(two, take_turn, prompts)
    assert min(sent_since(two, before)) > 100  # of 240


def test_a_stored_response_goes_on_wherever_its_next_turn_runs(two):
    turn = {"input": "the fox", "max_output_tokens": 3}
    first, before = post(two, "/v1/responses", **turn), each(two, "requests_total")
    for salt in "ab":
        reply = post(
            two, "/v1/responses", **turn, previous_response_id=first["id"], cache_salt=salt
        )
        assert reply["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert each(two, "requests_total") == [count + 1 for count in before]


def test_a_replica_that_restarts_from_a_changed_model_waits_for_an_update(
    two, folder, byte_model, byte_reference
):
    trained(byte_reference, folder / "model")
    shutil.rmtree(folder / "first")
    restart(two, 1)
    assert served_by(two, byte_reference) == [4, 0]
    assert update(two, byte_model) == 1
    assert served_by(two, byte_reference) == [2, 2]
    for _ in range(2):
        post(two, "/generate", input_ids=[5], max_tokens=1, model="first")


def test_a_dead_replica_fails_only_its_own_requests_and_comes_back_up_to_date(
    two, folder, byte_reference
):
    new = trained(byte_reference, folder / "new")
    adapted = save_adapter(new, folder / "a")
    assert update(two, folder / "new") == 2
    post(two, "/v1/load_lora_adapter", lora_name="a", lora_path=str(folder / "a"))
    assert served_by(two, new) == served_by(two, adapted, model="a") == [2, 2]

    post(two, "/pause")
    tokens, before = two.metric("vllm:generation_tokens_total"), each(two, "requests_total")
    with ThreadPoolExecutor(4) as pool:
        bodies = [LONG | {"max_tokens": 5, "stream": False}] * 4
        replies = [pool.submit(two.http.post, "/v1/completions", json=body) for body in bodies]
        wait_until(lambda: each(two, "requests_total") == [count + 2 for count in before])
        restart(two, 1)
        assert two.metric("vllm:generation_tokens_total") == tokens
        held = pool.submit(served_by, two, new)
        time.sleep(0.3)
        assert two.metric("vllm:generation_tokens_total") == tokens  # the new one is paused too
        post(two, "/resume")
    assert sorted(reply.result().status_code for reply in replies) == [200, 200, 503, 503]
    assert held.result()[1] and served_by(two, adapted, model="a") == [2, 2]
    assert update(two, folder / "new") == 3


def test_one_that_cannot_catch_up_serves_nothing_stale(two, folder, byte_model, byte_reference):
    shutil.copytree(byte_model, latest := folder / "latest")
    update(two, latest)
    shutil.copy(folder / "new/model.safetensors", latest)  # as a trainer's next save would
    restart(two, 0)
    assert each(two, "ready") == [0, 1] and two.http.get("/health").status_code == 200
    assert served_by(two, byte_reference) == [0, 4]
    update(two, byte_model)
    assert served_by(two, byte_reference) == [2, 2]


def test_a_refused_operation_changes_nothing_and_sleep_covers_both(two, byte_reference):
    post(two, "/update_weights_from_disk", 400, model_path="/no/such/folder")
    post(two, "/update_weights_from_disk", 400, model_path="a\0b")
    post(two, "/v1/unload_lora_adapter", lora_name="a")
    post(two, "/v1/unload_lora_adapter", 404, lora_name="a")
    post(two, "/sleep")
    assert "asleep" in post(two, "/generate", 503, input_ids=[5])["error"]["message"]
    post(two, "/wake_up")
    assert served_by(two, byte_reference) == [2, 2]
    assert each(two, "restarts_total") == [1, 2]


def test_hang_ups_and_aborts_reach_both(two):
    post(two, "/pause")
    with two.http.stream("POST", "/v1/completions", json=LONG | {"prompt": [[5], [6]]}):
        wait_until(lambda: two.metric("vllm:num_requests_waiting") == 2)
    wait_until(lambda: two.metric("vllm:num_requests_waiting") == 0)
    with two.http.stream("POST", "/v1/completions", json=LONG | {"prompt": [[5], [6]]}) as reply:
        wait_until(lambda: two.metric("vllm:num_requests_waiting") == 2)
        assert post(two, "/abort_request", abort_all=True)["aborted"] == 2
        assert reply.read().count(b'"finish_reason":"abort"') == 2
    post(two, "/resume")
    assert "Traceback" not in two.log.read_text()


def test_nothing_outlives_a_killed_parent(two):
    others = descendants(two.process.pid)
    assert len(others) > 2  # each replica has a process for grammars
    two.process.kill()
    wait_until(lambda: not any(map(is_alive, others)), 10)


def test_a_lone_engine_process_drains_even_if_it_is_signalled_too(byte_model, tmp_path):
    flags = *SMALL_FLAGS, "--engine-process", "--stream-interval=8"
    with serving(byte_model, tmp_path, *flags) as server:
        others = descendants(server.process.pid)
        with server.http.stream("POST", "/v1/completions", json=LONG | {"logprobs": 0}) as reply:
            for pid in server.process.pid, server.replica_pid(0):
                os.kill(pid, signal.SIGTERM)
            chunks = [json.loads(line[6:]) for line in reply.iter_lines() if line[6:7] == "{"]
        sizes = [len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks]
        assert sum(sizes) == 400 and len(sizes) < 400 / 8 + 10
        assert server.process.wait(20) == 0
        wait_until(lambda: not any(map(is_alive, others)), 10)
        assert "ERROR" not in server.log.read_text()


def test_a_replica_that_cannot_start_ends_the_server_with_one_line(tmp_path):
    arguments = ["serve", tmp_path, "--data-parallel-size=2", "--port=0"]
    result = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, timeout=START_SECONDS
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"error: {tmp_path} has no config.json")
