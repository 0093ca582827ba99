"""Each family's call and reasoning format on every chat protocol, under its template."""

import re
from itertools import product

import jsonschema
import pytest

from tests import tiny
from tests.engine.chat.families import (
    ARGUMENTS,
    FAMILIES,
    PARAMETERS,
    WEATHER,
    template_of,
    tokenizer_of,
)
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tests.server.protocols import PROTOCOLS, user
from tests.server.scripted import ScriptedEngine


@pytest.mark.parametrize(("name", "family"), FAMILIES.items(), ids=FAMILIES)
def test_a_round_trip_under_auto(name, family, byte_model, tmp_path):
    engine, thought = ScriptedEngine(byte_model, max_model_len=4096), "Hm." * bool(family.thought)
    engine.tokenizer = tokenizer_of(name, byte_model)
    with hosting("m", tmp_path, scripted=engine) as server:
        assert re.search(rf"Tool call format: {family.parser}\b", server.log.read_text())
        for protocol, stream in product(PROTOCOLS.values(), [False, True]):
            engine.script(family.thought + family.preamble.replace("TEXT", "Wait.") + family.call)
            options = {"tools": [WEATHER], "stream": stream, "system": "Be brief.", "limit": 400}
            first = protocol.ask(server, user("Paris?"), **options)
            assert (first.reasoning, first.text, first.ending) == (thought, "Wait.", "tools")
            assert first.parsed_calls == [("weather", ARGUMENTS)]

            engine.script(family.text.replace("TEXT", "Sunny."))
            history = user("Paris?") + first.history + protocol.results(first, "cloudless")
            second = protocol.ask(server, history, **options)
            prompt = engine.tokenizer.decode(second.prompt_ids)
            assert re.search(r"(?s)Looks it up.*Paris\?.*Wait\..*75001", prompt)
            assert family.result + "cloudless" in prompt
            assert second.reasoning + second.text == "Sunny."  # some prompts open a thought


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """It reasons in special tokens, and then answers in prose. `<|end|>` does not end its reply."""
    special = ["<|channel|>", "<|message|>", "<|stop|>", "<|start|>"]
    thought = [special[0], "analysis", special[1], "Hm.", *special[2:]]
    scripts = {"(cue)": [*thought, "assistant", "<|channel|>final<|message|>", "prose"]}
    template = template_of("gptoss") + "(cue)"
    folder = tiny.reciter(tmp_path_factory.mktemp("harmony"), scripts, template, special)
    for path in folder.glob("tokenizer*.json"):  # the tiny models end with <|end|>
        text = path.read_text().replace("<|end|>", "<|return|>")
        path.write_text(text.replace("<|stop|>", "<|end|>"))
    tiny.edit_json(folder / "config.json", max_position_embeddings=1024)
    with hosting(folder, folder, *SMALL_FLAGS) as running:
        yield running


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_harmony_through_the_engine(gpt_oss, protocol):
    answer = protocol.ask(gpt_oss, user("a"), stream=True)
    assert (answer.reasoning, answer.text, answer.ending) == ("Hm.", "prose", "stop")
    answer = protocol.ask(gpt_oss, user("a"), schema={"const": [1]})
    assert (answer.reasoning, answer.text, answer.ending) == ("Hm.", "[1]", "stop")
    answer = protocol.ask(gpt_oss, user("a"), tools=[WEATHER], choice="required")
    ((_, arguments),) = answer.parsed_calls
    assert (answer.reasoning, answer.text, answer.ending) == ("Hm.", "", "tools")
    jsonschema.validate(arguments, PARAMETERS)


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
