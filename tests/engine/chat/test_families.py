"""Each family's prompt, grammar and parser, together and with no flag."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from tests.engine.chat.families import ARGUMENTS, FAMILIES, PARAMETERS, template_of, tokenizer_of
from tests.sampling.grammar.walks import COMPILER, PIECES, VOCABULARY, accepts, walk
from tokenloom.engine.chat.conversation import Call, Conversation, Message
from tokenloom.engine.chat.formats import MARKERS, format_end_ids
from tokenloom.engine.chat.parser import ReplyParser
from tokenloom.engine.chat.renderer import Renderer
from tokenloom.engine.chat.tools import Tool, ToolUse
from tokenloom.engine.tokenizer.tokenizer import Tokenizer
from tokenloom.sampling.constraints import GrammarError, check_structured_outputs
from tokenloom.sampling.grammar.compiler import Grammar
from tokenloom.sampling.grammar.worker import Jobs

TOOL = Tool("weather", "Looks it up.", PARAMETERS, True)
LOOSE, USER = ToolUse((replace(TOOL, strict=False),)), Message("user", "Paris?")
JOBS = Jobs(PIECES)


@pytest.fixture(scope="module")
def renderers(byte_model):
    made = {}

    def get(name, *flags):
        if name not in made:
            made[name] = tokenizer_of(name, byte_model)
        return Renderer(made[name], *flags or ("auto", "auto"))

    get.tokenizers = made
    return get


def parse(expected, text, cut_off=False):
    """(reasoning, text, calls), which must not depend on whether the text is streamed."""
    results = []
    for chunks, held in ([text], float("inf")), (text, 0):
        parser = ReplyParser(expected, held)
        parts = [p for chunk in chunks for p in parser.feed(chunk)]
        said, calls = {"reasoning": "", "text": ""}, []
        for kind, piece in parts + parser.finish("", cut_off=cut_off):
            if kind in said:
                said[kind] += piece
            elif kind == "retract":
                calls.pop()
            elif kind == "call":
                calls.append("")
            else:
                calls[-1] += piece
        results.append((*said.values(), calls))
    assert results[0] == results[1]
    return results[0]


def prepared(renderer, conversation, own=None):
    """The reply's format, its grammar, and the check of a finished reply."""
    chat = renderer.prepare(conversation, own)
    (item,) = check_structured_outputs("", chat.tool_constraint or own).items()
    source = JOBS.translate(*item, chat.structure)
    grammar = Grammar(source, COMPILER.compile(source), VOCABULARY, None)
    return chat.expected, grammar, lambda text: JOBS.validate(*item, chat.structure, text)


def calling(number, text="", reasoning=""):
    call = Call(f"id{number}", "weather", json.dumps(ARGUMENTS))
    turn = Message("assistant", text, reasoning=reasoning, calls=(call,))
    return [turn, Message("tool", f"result{number}", call_id=call.id)]


each_family = pytest.mark.parametrize(("name", "family"), FAMILIES.items(), ids=FAMILIES)


@each_family
def test_a_reply_may_be_cut_anywhere(renderers, name, family):
    """Once a call's arguments have begun, what comes back is a start of them, and no text."""
    expected = renderers(name).render(Conversation([USER], LOOSE))[1]
    reply = family.thought + family.call
    thought, text, (whole,) = parse(expected, reply)
    assert (thought, text, json.loads(whole)) == ("Hm." * bool(family.thought), "", ARGUMENTS)
    begun = min(reply.index("zip"), reply.index("days"))
    forced = replace(expected, enforced=True, forced=True)
    for end in range(len(family.thought), len(reply)):
        for each in [forced, expected] if end >= begun else [forced]:
            _, text, calls = parse(each, reply[:end], cut_off=True)
            assert not text, reply[:end]
            assert whole.startswith("".join(calls))
            assert calls or end < begun


@each_family
def test_the_grammars_permit_what_the_model_writes_and_no_broken_call(renderers, name, family):
    renderer, good = renderers(name), family.thought + family.call
    bad, answer = good.replace("75001", "750011"), family.thought + family.text
    _, named, _ = prepared(renderer, Conversation([USER], ToolUse((TOOL,), "required", "weather")))
    assert [accepts(named, text) for text in (good, bad, answer)] == [True, False, False]

    _, strict, _ = prepared(renderer, Conversation([USER], ToolUse((TOOL,))))
    spoken = family.thought + family.preamble + family.call
    assert [accepts(strict, t) for t in (good, spoken, answer, bad)] == [True, True, True, False]


@each_family
def test_a_response_format_follows_reasoning_and_stands_beside_calls(renderers, name, family):
    own = {"json": {"type": "array", "items": {"type": "integer"}}}
    expected, grammar, validate = prepared(renderers(name), Conversation([USER], LOOSE), own)
    answer = family.thought + family.text.strip()
    for reply in answer.replace("TEXT", "[1]"), family.thought + family.call:
        assert accepts(grammar, reply)
        validate(reply)
    assert parse(expected, answer.replace("TEXT", "[1]"))[1:] == ("[1]", [])
    assert not accepts(grammar, answer)
    with pytest.raises(GrammarError):
        validate(answer.replace("TEXT", "[true]"))


@each_family
def test_earlier_rounds_are_shown_as_the_model_wrote_them(renderers, name, family):
    renderer = renderers(name)
    messages = [USER, *calling(1, "first"), Message("assistant", "Sunny."), USER]
    prompt, _ = renderer.render(Conversation(messages + calling(2, "second", "Hm."), LOOSE))
    assert "Looks it up." in prompt
    alone, _ = renderer.render(Conversation(messages + calling(2, "", "Hm."), LOOSE))
    assert prompt.count("Hm.") == alone.count("Hm.")  # some templates show no reasoning at all
    if family.parser in ("gemma4", "kimi_k2", "openai"):
        assert prompt.count("Hm.") == 1
        assert "<turn|>" not in prompt[prompt.index("second") : prompt.index("result2")]
    reached = 0
    for text in "first", family.result + "result1", "Sunny.", "second":
        reached = prompt.index(text, reached)
    # Kimi numbers its calls, and gpt-oss's template has the recipient in the other place.
    assert family.result.replace(":0", ":1") + "result2" in prompt
    call = family.call.partition("<|message|>")[2] or family.call
    assert call in prompt[prompt.index("first") : prompt.index("result1")]
    assert call.replace(":0", ":1") in prompt[reached:]


@each_family
def test_typed_control_tokens_stay_text(renderers, name, family):
    renderer, tokenizer = renderers(name), renderers.tokenizers[name]
    typed = "".join(map(tokenizer.backend.convert_ids_to_tokens, sorted(tokenizer.special_ids)))

    def control_ids(text):
        call = Call("a", "weather", json.dumps({"zip": text}))
        turns = [Message("assistant", calls=(call,)), Message("tool", text, call_id="a")]
        prompt, _ = renderer.render(Conversation([Message("user", text), *turns], LOOSE))
        return [token for token in tokenizer.encode(prompt) if token in tokenizer.special_ids]

    assert control_ids(typed) == control_ids("plain")


@each_family
def test_the_special_tokens_of_a_reply_are_markers(renderers, name, family):
    renderers(name)
    tokenizer = renderers.tokenizers[name]
    written = tokenizer.encode(family.thought + family.preamble + family.call + family.text)
    assert tokenizer.special_ids.intersection(written) <= tokenizer.marker_ids


def test_a_token_is_a_marker_or_an_end_only_under_its_own_familys_template(renderers):
    for name, markers, ends in (
        ("phi4_mini", {"<|tool_call|>", "<|/tool_call|>"}, set()),
        ("glm4", {"<|assistant|>"}, {"<|observation|>"}),
        (
            "gptoss",
            {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"},
            {"<|call|>", "<|return|>"},
        ),
    ):
        renderers(name)
        tokenizer = renderers.tokenizers[name]
        names = tokenizer.backend.convert_ids_to_tokens
        assert set(names(list(tokenizer.marker_ids))) == markers
        assert set(names(list(format_end_ids(tokenizer)))) == ends


ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL, PREAMBLE = "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"


@pytest.mark.parametrize(
    ("reply", "parsed"),
    [
        (" to=functions.weather<|channel|>commentary json<|message|>{}", ("", "", ["{}"])),
        ("<|channel|>analysis to=functions.weather code<|message|>{}<|call|>", ("", "", ["{}"])),
        ("<|channel|>commentary to=weather<|constrain|>json<|message|> {}", ("", "", ["{}"])),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c<|return|>", ("a\nb", "c", [])),
        (f"{PREAMBLE}a{NEXT}{FINAL}b<|end|>", ("", "a\nb", [])),
        (f"{FINAL}Use <|end|> and {FINAL}.", ("", f"Use <|end|> and {FINAL}.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("", "to=python 1 + 1", [])),
        (' to=functions.weather<|message|>{"a"}', ("", 'to=functions.weather {"a"}', [])),
        ("No header.", ("", "No header.", [])),
    ],
)
def test_harmony_messages(renderers, reply, parsed):
    expected = renderers("gptoss").render(Conversation([USER], LOOSE))[1]
    assert parse(expected, reply) == parsed


def test_a_cut_between_harmony_messages_leaves_no_marker_in_the_text(renderers):
    expected = renderers("gptoss").render(Conversation([USER]))[1]
    for after in NEXT.removeprefix("<|end|>") + FINAL, "<|start|>assistant to=functions.f":
        for end in range(len(after) + 1):
            assert parse(expected, f"{ANALYSIS}a<|end|>{after[:end]}", True) == ("a", "", [])


def test_gpt_oss_is_shown_the_reasoning_and_preamble_of_the_turn_in_progress(renderers):
    messages = [USER, *calling(1, "", "old"), Message("assistant", "Sunny."), USER]
    conversation = Conversation(messages + calling(2, "Wait.", "new"), LOOSE)
    prompt, _ = renderers("gptoss").render(conversation)
    assert f"{ANALYSIS}new{NEXT}{PREAMBLE}Wait.{NEXT} to=functions.weather" in prompt
    assert ">old<" not in prompt
    assert "type weather = " in prompt  # in spite of a default that is no string


def test_every_preamble_of_gpt_oss_is_shown_on_commentary(renderers):
    messages = [USER, *calling(1, "First.", "old"), Message("assistant", "Sunny."), USER]
    prompt, _ = renderers("gptoss").render(Conversation(messages + calling(2, "Second."), LOOSE))
    for text in "First.", "Second.":
        assert f"{NEXT}{PREAMBLE}{text}{NEXT} to=functions.weather" in prompt
    assert f"{FINAL}Sunny." in prompt


def test_a_prefilled_harmony_reply_goes_on_in_its_message(renderers):
    turns, call = [USER, Message("assistant", "So")], NEXT + FAMILIES["gptoss"].call
    for mode, reply, text in ("auto", " then" + call, " then"), ("required", call, ""):
        conversation = Conversation(turns, ToolUse((TOOL,), mode), {}, False, True)
        expected, grammar, _ = prepared(renderers("gptoss"), conversation)
        assert accepts(grammar, reply)
        assert parse(expected, reply) == ("", text, [json.dumps(ARGUMENTS)])


def test_harmony_with_a_parser_turned_off_still_loses_its_headers(renderers):
    expected = renderers("gptoss", "auto", "none").render(Conversation([USER]))[1]
    assert parse(expected, f"{ANALYSIS}a{NEXT}{FINAL}b") == ("", "a\nb", [])
    conversation = Conversation([USER], ToolUse((TOOL,), "required"))
    expected, grammar, _ = prepared(renderers("gptoss", "generic", "auto"), conversation)
    reply = f"{ANALYSIS}a{NEXT}{FINAL}{FAMILIES['smollm2'].call}"
    assert accepts(grammar, reply)
    assert parse(expected, reply) == ("a", "", [json.dumps(ARGUMENTS)])


@pytest.mark.parametrize(
    ("name", "effort", "shown", "ignored"),
    [
        ("gptoss", "high", "Reasoning: high", False),
        ("gptoss", "none", "Reasoning: low", True),
        ("gptoss", "xhigh", "Reasoning: high", True),
        ("deepseekv3_v5", "high", "><think>", True),
        ("deepseekv3_v5", "none", "></think>", False),
        ("granite", "low", "<response>", True),
        ("gemma4_v5", "low", "<|think|>", True),
    ],
)
def test_an_effort_reaches_the_template_under_its_own_name(renderers, name, effort, shown, ignored):
    renderer = renderers(name)
    assert shown in renderer.render(Conversation([USER], effort=effort))[0]
    assert renderer.ignored_effort_field("effort", effort) == ["effort"] * ignored


@pytest.mark.parametrize(
    ("template", "reply", "parsed"),
    [
        ("<response></response>", "<think>a</think><response>b</response>\n", ("a", "b")),
        ("<response></response>", "<response>b</response>", ("", "<response>b</response>")),
        (
            "Here is my response:",
            "Here is my thought process:\na\nHere is my response: b",
            ("a", "b"),
        ),
        (template_of("phi4_mini_reasoning"), "<think>a</think>b", ("a", "b")),
    ],
    ids=["granite-3.3", "granite-3.3-without-a-thought", "granite-3.2", "phi-4-mini"],
)
def test_other_ways_to_mark_reasoning(byte_model, template, reply, parsed):
    tokenizer = Tokenizer.load(byte_model, template + "{{ messages[0].content }}", MARKERS)
    expected = Renderer(tokenizer, "auto", "auto").render(Conversation([USER]))[1]
    assert parse(expected, reply)[:2] == parsed


@pytest.mark.parametrize("use", [LOOSE, ToolUse(())], ids=["tools", "no-tools"])
@pytest.mark.parametrize("effort", ["none", "high"])
def test_gemma_may_think_anywhere_and_though_thinking_is_off(renderers, use, effort):
    expected = renderers("gemma4_v5").render(Conversation([USER], use, effort=effort))[1]
    assert expected.needs_markers
    assert parse(expected, "<|channel>thought\n<channel|>Hi") == ("", "Hi", [])
    assert parse(expected, "A <|channel>thought\nHm.\n<channel|>B") == ("Hm.", "A B", [])
    for text, cut in ("", "<|channel>"), ("A", "<|channel>thou"):
        assert parse(expected, text + cut, cut_off=True) == ("", text, [])


@pytest.mark.parametrize("name", ["gemma4_v5", "qwen3_5_think", "glm4moe", "glm4_7", "kimi"])
def test_a_call_ends_an_open_thought_and_a_mention_of_its_opener_does_not(renderers, name):
    renderer, family = renderers(name), FAMILIES[name]
    free = renderer.render(Conversation([USER], LOOSE, effort="high"))[1]
    start, end = family.thought.split("Hm.")
    said = f"Use {free.calls.opener} now."
    reply, closed = f"{start}{said}\n{family.call}", start + said + end + family.call
    parsed = parse(free, closed)
    assert (*parsed[:2], json.loads(*parsed[2])) == (said, "", ARGUMENTS)
    assert parse(free, reply) == parse(free, reply + end) == parsed
    tools = TOOL, replace(TOOL, name="m\u00e9t\u00e9o")
    for mode, own in ("auto", None), ("required", None), ("auto", {"json": {"type": "array"}}):
        conversation = Conversation([USER], ToolUse(tools, mode), effort="high")
        expected, grammar, validate = prepared(renderer, conversation, own)
        for text in reply, closed, reply.replace("weather", tools[1].name):
            assert accepts(grammar, text)
            assert parse(expected, text) == parsed
            broken = text.replace("75001", "750011")
            assert not accepts(grammar, broken)
            assert not accepts(grammar, broken + end + family.call)
        if own:
            validate(reply)


@pytest.mark.parametrize(
    ("name", "parser"), [("deepseek_r1_distill", "generic"), ("deepseekv3_v2", "deepseek_v3")]
)
def test_of_r1s_distills_only_0528_has_a_format_of_its_own(byte_model, name, parser):
    tokenizer = Tokenizer.load(byte_model, template_of(name), MARKERS)
    assert parser in Renderer(tokenizer, "auto", "auto").describe()


@pytest.mark.parametrize("name", ["gemma4", "glm4moe", "glm4_7", "olmo3_instruct"])
def test_a_forced_call_in_another_syntax_parses_to_valid_arguments(renderers, name):
    text = {"type": "string", "maxLength": 4}
    inner = {"type": "object", "properties": {"b c": text, "A": {"enum": ["1", 1, {"k": [None]}]}}}
    properties = {"z": {"type": ["integer", "null"]}, "s": text | {"pattern": r"^\d+$"}}
    properties |= {"list": {"type": "array", "items": inner, "maxItems": 2}, "a=b:": text}
    schema = {"type": "object", "properties": properties, "required": ["s", "list"]}
    use = ToolUse((replace(TOOL, parameters=schema),), "required", "weather")
    conversation = Conversation([USER], use, {"enable_thinking": False})
    chat = renderers(name).prepare(conversation, None)
    (item,) = check_structured_outputs("", chat.tool_constraint).items()
    source = JOBS.translate(*item, chat.structure._replace(thinking="no"))
    grammar, rng = Grammar(source, COMPILER.compile(source), VOCABULARY, None), random.Random(0)
    replies = [reply for _ in range(25) if (reply := walk(grammar, rng))]
    assert len(replies) > 15
    for reply in replies:
        _, rest, (arguments,) = parse(chat.expected, reply)
        assert not rest
        jsonschema.validate(json.loads(arguments), schema)
