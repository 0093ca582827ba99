"""Two real servers behind the real vllm-router, on loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.clients.harness import FOLDER_VARIABLE
from tests.engine.helpers import wait_until
from tests.server.process import SMALL_FLAGS, Server, serving
from tests.server.protocols import PROTOCOLS, user

SEEDED = {"model": "m", "prompt": "the fox", "seed": 1, "max_tokens": 20, "min_p": 0.1}
SEEDED |= {"guided_regex": "[a-f]{9}", "repetition_penalty": 1.3, "return_token_ids": True}


@pytest.fixture(scope="module")
def servers(byte_model, tmp_path_factory):
    with ExitStack() as stack:
        folders = [tmp_path_factory.mktemp("server") for _ in range(2)]
        yield [stack.enter_context(serving(byte_model, each, *SMALL_FLAGS)) for each in folders]


@contextmanager
def routing(servers, policy):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-clients`"
    command = [Path(os.environ[FOLDER_VARIABLE]) / "bin/vllm-router", "--policy", policy]
    command += ["--worker-urls", *(server.url for server in servers), "--port", "30000"]
    router = Server(subprocess.Popen(command), None, "http://127.0.0.1:30000")

    def is_up():
        with suppress(httpx.TransportError):
            return router.http.get("/health").is_success

    try:
        wait_until(is_up)
        yield router
    finally:
        router.process.kill()
        router.process.wait()


def prompt_tokens(servers):
    return [server.metric("vllm:prompt_tokens_total") for server in servers]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_each_protocol_gives_a_servers_own_reply(servers, protocol, stream):
    def ask(server):
        return protocol.ask(server, user("the fox"), stream=stream, seed=3).token_ids

    with routing(servers, "round_robin") as router:
        before = prompt_tokens(servers)
        replies = [ask(router), ask(router)]
        assert all(now > then for now, then in zip(prompt_tokens(servers), before, strict=True))
    assert replies == [ask(servers[0])] * 2


def test_our_own_options_pass_through(servers):
    with routing(servers, "round_robin") as router:
        found, expected = (
            each.http.post("/v1/completions", json=SEEDED).json()["choices"]
            for each in (router, servers[0])
        )
    assert found == expected


@pytest.mark.parametrize("policy", ["cache_aware", "consistent_hash"])
def test_a_conversation_stays_with_its_cache(servers, policy):
    with routing(servers, policy) as router:
        for session in range(6):
            messages, earlier = user(f"{session} {policy} the quick brown fox {session}"), 0
            for _ in range(3):
                usage = router.lenient.chat.completions.create(
                    model="m",
                    messages=messages,
                    max_tokens=2,
                    extra_headers={"x-session-id": str(session)},
                ).usage
                assert usage.prompt_tokens_details.cached_tokens >= earlier - 8
                messages += [{"role": "assistant", "content": "a"}, *user("the dog")]
                earlier = usage.prompt_tokens


def test_requests_go_on_when_a_server_dies(servers):
    with routing(servers, "round_robin") as router:
        servers[1].process.kill()
        servers[1].process.wait()
        assert all(router.http.post("/v1/completions", json=SEEDED).is_success for _ in range(4))
