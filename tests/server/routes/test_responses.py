"""What is particular to /v1/responses: its kinds of tool and item, and its store."""

import base64
import json
import re
import typing

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseInputItemParam

from tests.server.hosted import hosting
from tests.server.scripted import ScriptedEngine
from tokenloom.server.protocol.custom_tools import InputReader, input_of
from tokenloom.server.routes.openai.responses import history, store

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}[assistant]{{ reasoning_effort }}"
)
RUN = {"type": "function", "name": "run", "parameters": {"type": "object"}}
EDIT = {"type": "custom", "name": "edit", "description": "Edits a file."}
NOTES = {"type": "namespace", "name": "notes", "description": "A notebook.", "tools": [RUN, EDIT]}
HI = {"role": "user", "content": "Hi"}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def scripted(byte_model):
    return ScriptedEngine(byte_model, TEMPLATE)


@pytest.fixture
def engine(scripted):
    scripted.script("ok")
    return scripted


@pytest.fixture(scope="module")
def site(scripted, tmp_path_factory):
    with hosting("m", tmp_path_factory.mktemp("responses"), scripted=scripted) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def create(site, stream=False, **fields):
    """Through the SDK, which checks every reply and event against its own types."""
    reply = site.client.responses.create(**{"model": "m", "input": "Hi"} | fields, stream=stream)
    return list(reply)[-1].response if stream else reply


def post(site, status=200, **fields):
    reply = site.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert reply.status_code == status, reply.text
    return reply


def ignored(reply):
    return reply.headers.get("x-ignored-fields", "").split(", ")


@streamed_or_not
def test_a_call_comes_back_with_its_namespace_apart_and_goes_in_again(engine, site, stream):
    tools = [RUN, NOTES, NOTES | {"name": "mail"}]
    said = call("notes__run", a=1) + call("run", a=2) + call("mail__edit", input="x")
    engine.script(said)
    output = create(site, stream, tools=tools).output
    assert [(item.type, item.namespace, item.name) for item in output] == [
        ("function_call", "notes", "run"),
        ("function_call", None, "run"),
        ("custom_tool_call", "mail", "edit"),
    ]
    assert "A notebook." in engine.prompts[0]
    create(site, tools=tools, input=[HI, *output, HI])
    assert f"[assistant]{said}[user]" in engine.prompts[1]


def test_flat_names_never_clash(engine, site):
    engine.script(call("notes__run") + call("notes__run_2"))
    output = create(site, tools=[NOTES, RUN | {"name": "notes__run"}]).output
    assert [(i.namespace, i.name) for i in output] == [(None, "notes__run"), ("notes", "run")]


def allowing(*tools, mode="required"):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "function", "name": "run"}, ["run"]),
        ({"type": "function", "name": "run", "namespace": "notes"}, ["notes__run"]),
        ({"type": "custom", "name": "edit"}, ["notes__edit"]),
        (allowing({"type": "function", "name": "run"}, {"type": "web_search"}), ["run"]),
        (allowing({"type": "custom", "name": "edit"}, mode="auto"), ["notes__edit"]),
        (allowing({"type": "namespace", "name": "notes"}), ["notes__run", "notes__edit"]),
    ],
)
def test_a_choice_limits_the_grammar_but_not_the_prompt(engine, site, choice, names):
    reply = create(site, tools=[RUN, NOTES, {"type": "web_search"}], tool_choice=choice)
    assert reply.tool_choice.to_dict() == choice
    grammar = str(engine.submitted[0].params.structured_outputs).replace("\\", "")
    every = ["run", "notes__run", "notes__edit"]
    assert [name for name in every if f'"{name}"' in grammar] == names
    assert all(f'"{name}"' in engine.prompts[0] for name in every)


def test_a_custom_call_streams_its_input_as_plain_text(engine, site):
    text = 'line "one"\n\t\\ 語 😀' * 20
    engine.script(call("edit", input=text) + call("edit", input="two"))
    events = list(site.client.responses.create(model="m", input="a", tools=[EDIT], stream=True))
    output = events[-1].response.output
    assert [item.input for item in output] == [text, "two"]
    for item in output:
        *deltas, done = [event for event in events if getattr(event, "item_id", "") == item.id]
        assert {event.type for event in deltas} == {"response.custom_tool_call_input.delta"}
        assert done.type == "response.custom_tool_call_input.done"
        assert "".join(event.delta for event in deltas) == done.input == item.input


@streamed_or_not
@pytest.mark.parametrize("limit", [2, 15, 55])
def test_a_forced_custom_call_is_an_item_wherever_it_is_cut(engine, site, stream, limit):
    engine.script(call("edit", input="z" * 99))
    reply = create(site, stream, tools=[EDIT], tool_choice="required", max_output_tokens=limit)
    (item,) = reply.output
    assert (item.type, item.name, item.status) == ("custom_tool_call", "edit", "incomplete")
    assert set(item.input) == ({"z"} if limit == 55 else set())


@given(st.text(), st.booleans(), st.integers(1, 9), st.integers(0, 60))
def test_an_input_is_the_same_however_it_is_split_or_cut(text, ascii_only, size, length):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ascii_only), InputReader()
    pieces = [reader.feed(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    assert "".join(pieces) + reader.finish() == input_of(arguments) == text
    assert text.startswith(input_of(arguments[:length]))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ("{}", ""),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        (r'{"input": "a\ud83d"}', "a\ufffd"),
    ],
)
def test_an_input_is_found_in_arguments_of_another_shape(arguments, text):
    assert input_of(arguments) == text


@pytest.mark.parametrize("regex", [r"[a-c]{2}-\d", r"^(yes|no)$", r"a|bc"])
def test_a_regex_format_holds_a_model_to_the_whole_input(server, regex):
    tool = EDIT | {"format": {"type": "grammar", "syntax": "regex", "definition": regex}}
    for seed in range(3):
        options = {"tool_choice": {"type": "custom", "name": "edit"}, "extra_body": {"seed": seed}}
        (item,) = create(server, tools=[tool], max_output_tokens=200, **options).output
        assert re.fullmatch(regex, item.input)


def test_a_lark_format_is_shown_and_named_as_not_enforced(engine, site):
    form = {"type": "grammar", "syntax": "lark", "definition": "start: WORD+"}
    assert ignored(post(site, tools=[EDIT | {"format": form}])) == ["tools.format"]
    assert "start: WORD+" in engine.prompts[0]


@streamed_or_not
def test_a_client_may_search_for_tools_which_can_then_be_called(engine, site, stream):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    engine.script(call("tool_search", query="notes"))
    (search,) = create(site, stream, tools=tools).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "notes"})
    engine.script(call("notes__run"))
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [NOTES]}
    (made,) = create(site, stream, tools=tools, input=[HI, search, found]).output
    assert (made.namespace, made.name) == ("notes", "run")
    assert call("tool_search", query="notes") + "[tool]notes__run" in engine.prompts[0]


def test_hosted_tools_are_passed_over_and_named(engine, site):
    hosted = [{"type": "web_search"}, {"type": "mcp", "authorization": "secret"}]
    reply = post(site, tools=[RUN, *hosted])
    assert ignored(reply)[:2] == ["tools.web_search", "tools.mcp"]
    assert "secret" not in reply.text
    post(site, tools=[RUN])
    assert engine.prompts[0] == engine.prompts[1]


@streamed_or_not
def test_references_give_the_prompt_that_their_items_would(engine, site, stream):
    engine.script("<think>Hm.</think>Sure." + call("notes__edit", input="x"))
    first = create(site, stream, tools=[NOTES])
    result = {"type": "custom_tool_call_output", "call_id": first.output[2].call_id, "output": "y"}
    bare = {"type": "reasoning", "id": first.output[0].id, "summary": []}
    for said in (
        first.output,
        [{"type": "item_reference", "id": item.id} for item in first.output],
        [{"id": item.id} for item in first.output],
        [bare, *first.output[1:]],
    ):
        create(site, tools=[NOTES], input=[HI, *said, result])
    create(site, tools=[NOTES], input=[result], previous_response_id=first.id)
    (prompt,) = set(engine.prompts[1:])
    assert f"[assistant]<think>Hm.</think>Sure.{call('notes__edit', input='x')}[tool]y" in prompt


def test_an_item_goes_with_its_response(engine, site, monkeypatch):
    monkeypatch.setattr(store, "MOST_RESPONSES", 2)
    dropped, deleted, _ = create(site), create(site), create(site)
    site.client.responses.delete(deleted.id)
    for gone in dropped, deleted, create(site, store=False):
        with pytest.raises(openai.NotFoundError, match=r"input\[1].id: .* is not stored"):
            create(site, input=[HI, {"type": "item_reference", "id": gone.output[0].id}])


def test_references_cannot_multiply_an_item_without_bound(engine, site, monkeypatch):
    monkeypatch.setattr(history, "MOST_REFERRED_CHARACTERS", 1000)
    reference = {"id": create(site).output[0].id}
    assert "refers to over 1,000" in post(site, 400, input=[reference] * 9).text


def text(words, kind="input_text"):
    return {"type": kind, "text": words}


ID = {"call_id": "c"}
FILE = "data:text/plain;base64," + base64.b64encode(b"MARK").decode()
# Each holds the word MARK, in a place from which it must reach the prompt.
SPOKEN = [
    {"type": "message", "role": "user", "content": ["MARK"]},
    {"role": "user", "content": text("MARK")},
    {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": FILE}]},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "MARK"}]},
    {"role": "assistant", "content": None, "reasoning": "MARK"},
    text("MARK"),
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "MARK"}]},
    {"role": "assistant", "content": [text("MARK", "reasoning_text")]},
    {"type": "agent_message", "author": "a", "recipient": "b", "content": [text("MARK")]},
    {
        "type": "agent_message",
        "content": [{"type": "encrypted_content", "encrypted_content": "MARK"}],
    },
    {"type": "reasoning", "summary": [text("MARK", "summary_text")], "content": None},
    {"type": "function_call", "name": "f", "arguments": {"a": "MARK"}, **ID},
    {"type": "function_call", "name": "MARK", "id": "c"},
    {"type": "function_call_output", "output": {"a": "MARK"}, **ID},
    {"type": "function_call_output", "output": [{"type": "row", "a": "MARK"}], **ID},
    {"type": "function_call_output", "output": [text("MARK")], "name": "f"},
    {"type": "custom_tool_call", "name": "f", "input": "MARK", **ID},
    {"type": "custom_tool_call_output", "output": [text("MARK")], **ID},
    {"type": "local_shell_call", "action": {"type": "exec", "command": ["MARK"]}, **ID},
    {"type": "local_shell_call_output", "id": "c", "output": "MARK"},
    {"type": "shell_call", "action": {"commands": ["MARK"]}, **ID},
    {"type": "shell_call_output", "output": [{"stdout": "MARK", "stderr": ""}], **ID},
    {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "MARK"}, **ID},
    {"type": "apply_patch_call_output", "status": "failed", "output": "MARK", **ID},
    {"type": "clock_call", "name": "MARK", **ID},
    {"type": "clock_call_output", "output": "MARK", **ID},
    {"type": "program", "code": "MARK", **ID},
    {"type": "program_output", "result": "MARK", **ID},
    {"type": "tool_search_call", "arguments": {"query": "MARK"}},
    {"type": "tool_search_output", "tools": [RUN | {"description": "MARK"}]},
    {"type": "additional_tools", "role": "developer", "tools": [NOTES | {"description": "MARK"}]},
    {"type": "configuration_update", "reasoning": {"effort": "MARK"}},
    {"type": "current_time_reminder", "current_time": "MARK"},
    {"type": "mcp_call", "id": "c", "name": "f", "arguments": "{}", "output": "MARK"},
    {"type": "mcp_call", "id": "c", "name": "f", "arguments": "{}", "error": {"message": "MARK"}},
    {"type": "file_search_call", "id": "c", "queries": ["a"], "results": [{"text": "MARK"}]},
    {"type": "web_search_call", "id": "c", "action": {}, "results": [{"snippet": "MARK"}]},
    {"type": "code_interpreter_call", "id": "c", "code": "a", "outputs": [{"logs": "MARK"}]},
]
PASSED_OVER = [
    {"type": "web_search_call", "id": "c", "action": {"type": "search", "query": "a"}},
    {"type": "image_generation_call", "id": "c", "result": "AAAA"},
    {"type": "computer_call", "action": {"type": "screenshot"}, **ID},
    {"type": "computer_call_output", "output": {"type": "computer_screenshot"}, **ID},
    {"type": "mcp_list_tools", "tools": [{"name": "f", "input_schema": {}}]},
    {"type": "mcp_approval_request", "name": "f", "arguments": "{}"},
    {"type": "mcp_approval_response", "approve": True},
    {"type": "reasoning_deadline", "deadline": "soon"},
    *({"type": f"video_{a}_call{b}", **ID} for a in ("read", "metadata") for b in ("", "_output")),
]
REFUSED = [{"type": "compaction", "encrypted_content": "AAAA"}, {"type": "compaction_trigger"}]


def each(items):
    return pytest.mark.parametrize("item", items, ids=lambda item: item.get("type", "message"))


@each(SPOKEN)
def test_an_items_text_reaches_this_prompt_and_the_next(engine, site, item):
    first = post(site, input=[HI, item, HI]).json()
    post(site, previous_response_id=first["id"])
    assert ["MARK" in prompt for prompt in engine.prompts] == [True, True]


@each(PASSED_OVER)
def test_a_hosted_tools_item_with_no_text_is_passed_over_and_named(engine, site, item):
    assert f"input.{item['type']}" in ignored(post(site, input=[HI, item]))
    assert engine.prompts == ["[user]Hi[assistant]"]


@each(REFUSED)
def test_a_compaction_is_refused_since_it_stands_for_turns_that_we_cannot_read(site, item):
    assert post(site, 400, input=[HI, item]).json()["error"]["param"] == "input[1]"


def test_those_are_all_the_kinds_of_item_in_the_sdk():
    def literals(hint):
        inner = (kind for part in typing.get_args(hint) for kind in literals(part))
        return [hint] if isinstance(hint, str) else inner

    forms = typing.get_args(ResponseInputItemParam)
    kinds = {kind for form in forms for kind in literals(typing.get_type_hints(form)["type"])}
    assert kinds - {item.get("type") for item in SPOKEN + PASSED_OVER + REFUSED} == {
        "item_reference"
    }


def test_two_messages_in_a_row_stay_apart(engine, site):
    said = [{"role": "assistant", "content": word} for word in ("one", "two")]
    post(site, input=[HI, *said, HI])
    assert "onetwo" not in engine.prompts[0]
    assert engine.prompts[0].index("one") < engine.prompts[0].index("two")


def test_truncation_auto_drops_the_oldest_turns_and_keeps_the_instructions(engine, site):
    turns = [
        {"role": role, "content": f"<{n}>" + "z" * 300}
        for n, role in enumerate(["user", "assistant"] * 6 + ["user"])
    ]
    fields = {"input": turns, "instructions": "Be kind."}
    assert post(site, 400, **fields).json()["error"]["code"] == "context_length_exceeded"
    assert create(site, truncation="auto", **fields).truncation == "auto"
    (prompt,) = engine.prompts
    assert ["Be kind." in prompt, "<0>" in prompt, "<12>" in prompt] == [True, False, True]


@pytest.mark.parametrize("limit", [2047, 64_000])
def test_truncation_auto_lowers_the_limit_before_it_cuts_the_question(engine, site, limit):
    post(site, truncation="auto", instructions="Be kind.", max_output_tokens=limit)
    assert engine.prompts == ["[system]Be kind.[user]Hi[assistant]"]
    (request,) = engine.submitted
    assert len(request.prompt) + request.max_tokens == 2048


def test_truncation_auto_keeps_the_end_of_one_long_turn(engine, site):
    post(site, truncation="auto", input="z" * 5000 + "?", max_output_tokens=48)
    (request,) = engine.submitted
    assert (len(request.prompt), request.max_tokens) == (2000, 48)
    assert engine.prompts[0].endswith("zz?[assistant]")


def test_words_in_a_neighbouring_field_are_read_or_named(engine, site):
    items = [
        HI | {"summary": "W0"},
        {"type": "reasoning", "text": "W1"},
        {"type": "function_call", "call_id": 7, "name": "run", "input": {"k": "W2"}},
        {"type": "function_call_output", "call_id": 7, "output": "", "error": "W3"},
    ]
    assert ignored(post(site, input=items)) == ["input.summary"]
    assert re.findall(r"W\d", engine.prompts[0]) == ["W1", "W2", "W3"]


def test_the_spellings_of_other_servers_take_effect(engine, site):
    schema = {"type": "object", "required": ["a"]}
    post(site, input="one two three", max_output_tokens=-1)
    post(site, input="one two three", truncate_prompt_tokens=5, max_output_tokens=2.0)
    post(site, text={"format": {"type": "json_object", "schema": schema}})
    whole, cut, constrained = engine.submitted
    assert whole.max_tokens == engine.max_model_len - len(whole.prompt)
    assert (list(cut.prompt), cut.max_tokens) == (list(whole.prompt[-5:]), 2)
    assert json.loads(constrained.params.structured_outputs["json"]) == schema


def test_a_typed_control_token_is_text_unless_it_is_allowed(engine, site):
    backend = engine.tokenizer.backend
    post(site, input=backend.eos_token)
    post(site, input=backend.eos_token, allow_special_tokens=True)
    assert [backend.eos_token_id in r.prompt for r in engine.submitted] == [False, True]


def test_only_codex_gets_a_full_context_as_a_failed_stream(engine, site):
    body = {"input": "z" * 3000, "stream": True}
    post(site, 400, **body)
    labels = {"route": "/v1/responses", "status": "400"}
    before = site.metric("tokenloom:refusals_total", **labels)
    reply = site.http.post("/v1/responses", json=body, headers={"originator": "codex_exec"})
    event = json.loads(reply.text.partition("data: ")[2])
    assert (reply.status_code, event["type"]) == (200, "response.failed")
    assert event["response"]["error"]["code"] == "context_length_exceeded"
    assert site.metric("tokenloom:refusals_total", **labels) == before + 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [RUN | {"type": "fuction"}]}, "tools[0].type"),
        ({"tools": [NOTES | {"tools": [NOTES]}]}, "tools[0].tools[0].type"),
        ({"tools": [{"type": "namespace", "name": "a"}]}, "tools[0].tools"),
        ({"tools": [NOTES, NOTES]}, "tools"),
        ({"tools": [EDIT | {"format": {"type": "grammar"}}]}, "tools[0].format.definition"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [RUN], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [RUN], "tool_choice": allowing(EDIT)}, "tool_choice"),
        ({"input": [{"type": "mesage"}]}, "input[0].type"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": [{"type": "configuration_update", "tools": {}}]}, "input[0].tools"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0].tool_calls"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
    ],
)
def test_bad_input_names_its_field(site, fields, param):
    assert post(site, 400, **fields).json()["error"]["param"] == param
