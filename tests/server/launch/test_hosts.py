"""Two real processes, each with two CPU devices, as one slice on loopback."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from hashlib import sha256

import openai
import pytest

from tests.adapters import save_adapter
from tests.engine.helpers import run_in_process
from tests.engine.live.conftest import trained
from tests.server.process import COMMAND, SMALL_FLAGS, serving
from tests.server.routes.test_admin import check_served, post
from tokenloom.engine.distributed.roll_call import SILENCE_SECONDS

FLAGS = [*SMALL_FLAGS, "--tensor-parallel-size=4", "--max-num-batched-tokens=4"]
FLAGS += ["--step-timeout=25"]
REQUESTS = [
    {"temperature": 0, "echo": True},
    {"seed": 1, "frequency_penalty": 0.5, "top_p": 0.9, "extra_body": {"repetition_penalty": 1.2}},
    {"seed": 2, "n": 3, "extra_body": {"structured_outputs": {"regex": "[a-f]{3}-[0-9]{4}"}}},
]


@contextmanager
def two_hosts(model, folder, monkeypatch, *more):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [*FLAGS, *more, f"--coordinator-address={address}", "--num-processes=2"]
    # Only the leader may find programs in its cache, as when one host of a slice is replaced.
    own = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_LOG_COMPILES": "1"}
    own["JAX_DUMP_IR_TO"] = str(folder / "follower")
    with (folder / "follower.log").open("w") as log:
        command = [*COMMAND, "serve", model, *flags, "--process-id=1"]
        follower = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | own)
    monkeypatch.setenv("JAX_DUMP_IR_TO", str(folder / "leader"))
    try:
        with serving(model, folder, *flags, "--process-id=0") as leader:
            yield leader, follower
    finally:
        follower.kill()
        follower.wait()


def ask(server):
    replies = [
        server.lenient.completions.create(model="m", prompt="the quick brown fox", logprobs=1, **r)
        for r in REQUESTS
    ]
    choices = [choice for reply in replies for choice in reply.choices]
    logprobs = [value or 0 for choice in choices for value in choice.logprobs.token_logprobs]
    return [choice.text for choice in choices], logprobs


@pytest.mark.slow
def test_a_slice_gives_one_devices_replies_and_stops_together(
    server, piece_model, tmp_path, monkeypatch
):
    def followers_compiles():
        return (tmp_path / "follower.log").read_text().count("Compiling ")

    def programs_of(host):
        return sorted(sha256(path.read_bytes()).digest() for path in (tmp_path / host).iterdir())

    texts, logprobs = ask(server)
    run_in_process("convert", piece_model, tmp_path / "converted")
    # The model drafts for itself in int8, so that most drafts are right and some are wrong.
    drafter = {"model": str(piece_model), "quantization": "int8", "num_speculative_tokens": 2}
    flags = f"--speculative-config={json.dumps(drafter | {'adaptive': False})}", "--engine-process"
    with two_hosts(tmp_path / "converted", tmp_path, monkeypatch, *flags) as (leader, follower):
        compiled, logged = leader.metric("tokenloom:compilations_total"), followers_compiles()
        assert ask(leader) == (texts, pytest.approx(logprobs, abs=1e-3))
        counters = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))
        accepted, drafted = map(leader.metric, counters)
        assert 0 < accepted < drafted
        assert leader.metric("tokenloom:compilations_total") == compiled
        time.sleep(SILENCE_SECONDS + 12)  # also past gloo's 30 seconds, and --step-timeout
        assert ask(leader)[0] == texts
        assert followers_compiles() == logged > 0
        for process in follower, leader.process:
            process.send_signal(signal.SIGTERM)
        assert (leader.process.wait(60), follower.wait(60)) == (0, 0)
    # Collectives meet by their program's fingerprint, so the hosts' must not differ by a byte.
    assert programs_of("leader") == programs_of("follower") != []


def check_updates_and_adapters(leader, reference, folder):
    """The leader runs in `folder` and the follower does not, so only it finds a relative path."""
    new, adapted = trained(reference, folder / "new"), save_adapter(reference, folder / "adapter")
    compiled = leader.metric("tokenloom:compilations_total")
    post(leader, "/v1/load_lora_adapter", lora_name="a", lora_path="adapter")
    refused = post(leader, "/update_weights_from_disk", 400, model_path="./new")
    assert "another host failed" in refused["error"]["message"]
    check_served(leader, adapted, model="a")
    post(leader, "/sleep?level=2")
    post(leader, "/update_weights_from_disk", model_path=str(folder / "new"))
    post(leader, "/wake_up")
    check_served(leader, new)
    assert leader.metric("tokenloom:compilations_total") == compiled


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["follower", "leader"])
def test_a_slice_takes_updates_and_a_dead_host_ends_the_other(
    victim, server, piece_model, piece_reference, tmp_path, monkeypatch
):
    texts, logprobs = ask(server)
    flags = ["--enable-admin-routes", "--enable-lora", "--engine-process"] * (victim == "follower")
    with two_hosts(piece_model, tmp_path, monkeypatch, *flags) as (leader, follower):
        assert ask(leader) == (texts, pytest.approx(logprobs, abs=1e-3))  # with no speculation
        if flags:
            check_updates_and_adapters(leader, piece_reference, tmp_path)
        endless = {"n": 128, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
        stream = leader.lenient.completions.create(model="m", prompt="a", stream=True, **endless)
        next(stream)
        if victim == "leader":
            leader.process.kill()
            assert follower.wait(60) != 0
            return
        follower.kill()
        with pytest.raises(openai.APIError, match=r"was lost|step failed"):
            list(stream)
        assert leader.process.wait(60) == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--num-processes=2"], "give all of"),
        (["--coordinator-address=here", "--num-processes=2", "--process-id=0"], "HOST:PORT"),
        (["--coordinator-address=127.0.0.1:1", "--num-processes=2", "--process-id=2"], "from 0"),
    ],
)
def test_bad_slice_flags_are_refused_before_any_connection(flags, named):
    with pytest.raises(SystemExit, match=named):
        run_in_process("serve", "model", *flags)
