"""The generic, XML and [THINK] formats on every chat protocol, under their models' templates."""

import re
from itertools import product

import jsonschema
import pytest

from tests import tiny
from tests.engine.chat.test_real_templates import FOLDER
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.server.protocols import PROTOCOLS, user
from tests.server.scripted import ScriptedEngine

PROPERTIES = {"zip": {"type": "string", "maxLength": 5}, "days": {"enum": [1, 2]}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["zip", "days"]}
WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS}
GENERIC_CALL = (
    '<tool_call>{"name": "weather", "arguments": {"zip": "75001", "days": 2}}</tool_call>'
)
CASES = {
    "smollm2": ("generic .*it has none; reasoning format: none", "", GENERIC_CALL),
    "glm4moe": ("generic .*is unknown.*<think>", "Hm.", "<think>Hm.</think>" + GENERIC_CALL),
    "qwen3_coder": (
        "qwen3_coder",
        "",
        "<tool_call>\n<function=weather>\n<parameter=zip>\n75001\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "mistral_medium_3_5": (
        r"mistral; reasoning format: \[THINK]",
        "Hm.",
        '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"zip": "75001", "days": 2}',
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_round_trip_under_auto(name, byte_model, tmp_path):
    logged, thought, reply = CASES[name]
    engine = ScriptedEngine(byte_model, str(FOLDER / f"{name}.jinja"))
    with hosting("m", tmp_path, scripted=engine) as server:
        assert re.search(f"Tool call format: {logged}", server.log.read_text())
        for protocol, stream in product(PROTOCOLS.values(), [False, True]):
            engine.script(reply)
            options = {"tools": [WEATHER], "stream": stream, "system": "Be brief."}
            first = protocol.ask(server, user("Paris?"), **options)
            assert (first.reasoning, first.text, first.ending) == (thought, "", "tools")
            assert first.parsed_calls == [("weather", {"zip": "75001", "days": 2})]

            engine.script("Sunny.")
            history = user("Paris?") + first.history + protocol.results(first, "cloudless")
            second = protocol.ask(server, history, **options)
            prompt = engine.tokenizer.decode(second.prompt_ids)
            assert re.search(r"Looks it up.*Paris\?.*75001.*cloudless", prompt, re.DOTALL)
            assert second.text == "Sunny."
            assert "<arg_key>" not in prompt  # GLM is shown only the format that can be read


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """It thinks in special tokens, and then writes nothing that a grammar would permit."""
    template = "{# [THINK] #}{% for m in messages %}{{ m.content }}{% endfor %}"
    scripts = {"(cue)": ["[THINK]", "Hm.", "[/THINK]", "prose"]}
    folder = tiny.reciter(
        tmp_path_factory.mktemp("xml"), scripts, template, ["[THINK]", "[/THINK]"]
    )
    with hosting(folder, folder, *SMALL_FLAGS, "--tool-call-parser", "qwen3_xml") as running:
        yield running


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_a_forced_xml_call_follows_reasoning_in_special_tokens(reciter, protocol):
    tool = {"name": "w", "parameters": PARAMETERS}
    answer = protocol.ask(reciter, user("(cue)"), limit=9)
    assert (answer.reasoning, answer.text) == ("Hm.", "prose")
    answer = protocol.ask(reciter, user("(cue)"), tools=[tool], choice="w", limit=150)
    ((_, arguments),) = answer.parsed_calls
    assert (answer.reasoning, answer.ending) == ("Hm.", "tools")
    jsonschema.validate(arguments, PARAMETERS)


@pytest.mark.parametrize(("flags", "by_default"), [([], 1), (["--allow-special-tokens"], 2)])
def test_the_operator_or_the_request_may_allow_control_tokens(
    byte_model, tmp_path, flags, by_default
):
    engine = ScriptedEngine(byte_model)
    with hosting("m", tmp_path, *flags, scripted=engine) as server:
        for protocol in PROTOCOLS.values():
            for allow, ends in (None, by_default), (False, 1), (True, 2):
                ids = protocol.ask(server, user("a<|end|>b"), allow_special_tokens=allow).prompt_ids
                assert ids.count(engine.tokenizer.end_token_id) == ends
                assert engine.tokenizer.decode(ids) == "user: a<|end|>b<|end|>assistant:"
