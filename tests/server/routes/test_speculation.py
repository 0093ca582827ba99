"""Over HTTP, a server with speculation gives the replies of one without."""

import json
import re
from contextlib import ExitStack

import pytest

from tests import tiny
from tests.engine.helpers import wait_until
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.server.routes.test_tools import CITY, CLOCK, SCRIPTS, TEMPLATE, WEATHER
from tokenloom.engine.runner import memory
from tokenloom.sampling.grammar import matcher
from tokenloom.server.launch import http_server

SPECULATION = {"method": "ngram", "prompt_lookup_max": 1, "adaptive": False}
SPECULATION |= {"num_speculative_tokens": 3}
# The prompt quotes the script that follows its cue, with one slip, so that some drafts are wrong.
SCRIPT = SCRIPTS["[two]"]
PROMPT = "".join([*SCRIPT[:6], "oops", *SCRIPT[6:], "[two]"])
MESSAGES = [{"role": "user", "content": PROMPT}]
TOOLS = [WEATHER, CLOCK]
CHAT = {"messages": MESSAGES, "tools": [{"type": "function", "function": t} for t in TOOLS]}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
CONSTRAINED = {
    "[call]": ['<tool_call>\n{"name": "clo', 'ck", "argu', 'ments": {}', "}\n</tool_call>"],
    "[city]": ['{"c', 'ity"', ': "R', 'ome"', " }"],  # the second and fourth are forced text
}


def quoting(cue):
    return {"messages": [{"role": "user", "content": "".join([*CONSTRAINED[cue], cue])}]}


BODIES = {
    "calls": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
    "forced call": ("/v1/chat/completions", CHAT | quoting("[call]") | {"tool_choice": "required"}),
    "schema": ("/v1/chat/completions", quoting("[city]") | {"response_format": SCHEMA}),
    "stop": ("/v1/chat/completions", {"messages": MESSAGES, "stop": "me look"}),
    "messages": (
        "/v1/messages",
        {
            "messages": MESSAGES,
            "max_tokens": 99,
            "tools": [{"name": t["name"], "input_schema": t["parameters"]} for t in TOOLS],
        },
    ),
    "responses": (
        "/v1/responses",
        {"input": PROMPT, "tools": [{"type": "function", **tool} for tool in TOOLS]},
    ),
    "completions": (
        "/v1/completions",
        {"prompt": PROMPT, "logprobs": 2, "echo": True, "max_tokens": 7},
    ),
}
FRESH = re.compile(
    r'"(id|item_id|call_id|signature|created|created_at|completed_at)": ?("[^"]*"|\d+)'
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = tiny.reciter(tmp_path_factory.mktemp("reciter"), SCRIPTS | CONSTRAINED, TEMPLATE)
    flags = *SMALL_FLAGS, "--no-enable-prefix-caching"  # so that usage does not depend on the order
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr(memory, "_buckets", lambda first, limit: (limit,))
        for limit in "LOOKAHEAD_SECONDS", "LOOKAHEAD_LIMIT_SECONDS":  # a slow machine drafts too
            patch.setattr(matcher, limit, 60)
        patch.setattr(http_server, "REPORT_SECONDS", 0.1)
        yield [
            stack.enter_context(hosting(model, tmp_path_factory.mktemp("log"), *flags, *more))
            for more in ([], ["--speculative-config", json.dumps(SPECULATION)])
        ]


def post(server, route, body):
    reply = server.http.post(route, json={"model": "m", "seed": 1, "temperature": 0.8} | body)
    assert reply.status_code == 200, reply.text
    return reply


def counters(server):
    names = "drafts", "draft_tokens", "accepted_tokens"
    return [server.metric(f"vllm:spec_decode_num_{name}_total") for name in names]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_a_reply_is_the_same_to_the_byte_but_for_its_ids(servers, name, stream):
    route, body = BODIES[name]
    accepted = counters(servers[1])[2]
    plain, drafted = (post(server, route, body | {"stream": stream}).text for server in servers)
    assert FRESH.sub("", drafted) == FRESH.sub("", plain)
    assert counters(servers[1])[2] > accepted
    if name in ("calls", "messages", "responses"):
        assert all(text in plain for text in ("Two cities.", "Paris", "Rome"))


def test_drafts_are_reported_on_request_and_counted(servers):
    body = {"prompt": PROMPT, "return_drafted": True}
    before = counters(servers[1])
    plain, marks = (
        post(s, "/v1/completions", body).json()["choices"][0]["drafted"] for s in servers
    )
    drafts, drafted, accepted = (a - b for a, b in zip(counters(servers[1]), before, strict=True))
    assert (plain, counters(servers[0])) == ([False] * (len(SCRIPT) + 1), [0, 0, 0])
    assert len(marks) == len(plain) and not marks[0] and not marks[6]  # the first, and the slip
    assert 0 < sum(marks) == accepted < drafted <= 3 * drafts
    line = r"% used; \d+ of [1-9]\d* draft tokens accepted \(\d+%\)"
    wait_until(lambda: re.search(line, servers[1].log.read_text()))
