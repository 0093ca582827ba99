import json
from dataclasses import dataclass

import pytest

from tests.server.process import Server
from tests.server.scripted import ScriptedEngine

# It shows every field of every turn, and calls tools as Hermes does.
OPEN_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
_HELLO = [{"role": "user", "content": "Hello"}]
_SMALLEST_BODIES = {
    "/v1/chat/completions": {"messages": _HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 99},
    "/v1/messages/count_tokens": {"messages": _HELLO},
    "/generate": {"prompt": "Hello"},
    "/tokenize": {"messages": _HELLO},
}


@dataclass
class Wire:
    """Sends raw bodies to a scripted engine. `fields` are added to the route's smallest body."""

    engine: ScriptedEngine
    site: Server

    def post(self, route, reply="ok", **fields):
        self.engine.script(reply)
        body = json.dumps(_SMALLEST_BODIES.get(route, {}) | fields)  # it escapes half a pair
        headers = {"content-type": "application/json"}
        return self.site.http.post(route, content=body, headers=headers)

    def request(self, route, **fields):
        """What the engine is asked for."""
        reply = self.post(route, **fields)
        assert reply.status_code == 200, reply.text
        (request,) = self.engine.submitted
        return request

    def prompt(self, route, **fields):
        return self.engine.tokenizer.decode(self.request(route, **fields).prompt)

    def refusal(self, route, **fields):
        reply = self.post(route, **fields)
        assert (reply.status_code, self.engine.submitted) == (400, []), reply.text
        return reply.json()["error"]["message"]

    def ignored(self, route, **fields):
        reply = self.post(route, **fields)
        assert reply.status_code == 200, reply.text
        return set(reply.headers.get("x-ignored-fields", "").split(", ")) - {""}


@pytest.fixture(scope="module")
def wire(byte_model, tmp_path_factory):
    # This starts JAX's backend, which must wait until pytest has configured the devices.
    from tests.server.hosted import hosting

    engine = ScriptedEngine(byte_model, OPEN_TEMPLATE)
    with hosting("m", tmp_path_factory.mktemp("wire"), scripted=engine) as site:
        yield Wire(engine, site)
