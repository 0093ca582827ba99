"""`chat`, the results of `apply_chat_template` as prompts, and the progress bar."""

import asyncio
import json
import sys

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.conftest import SMALL
from tests.engine.helpers import greedy
from tests.server.routes.test_tools import CITY, SCRIPTS, TEMPLATE, WEATHER
from tokenloom.engine import LLM, AsyncLLM, StartupError
from tokenloom.engine.llm import collect
from tokenloom.sampling import InvalidRequestError, SamplingParams

SHORT = [{"role": "user", "content": "the fox"}]
LONG = [
    {"role": "system", "content": "one two"},
    *SHORT,
    {"role": "assistant", "content": "the dog"},
    {"role": "user", "content": "hello"},
]


def prompts_of(results):
    return [result.prompt_token_ids for result in results]


def test_chat_renders_as_transformers_does(piece_llm, piece_reference):
    ids = piece_reference.chat_ids
    results = piece_llm.chat([SHORT, LONG], greedy(), chat_template_kwargs={"speaker": "fox"})
    assert prompts_of(results) == [ids(each, speaker="fox") for each in (SHORT, LONG)]
    for result in results:
        piece_reference.check_greedy(result)
        assert result.choices[0].message["role"] == "assistant"
    parts = [{"role": "user", "content": [{"type": "text", "text": "the fox"}]}]
    assert prompts_of(piece_llm.chat(parts, greedy(1))) == [ids(SHORT)]
    closed = {"add_generation_prompt": False}
    for options in closed, closed | {"continue_final_message": True}:
        assert prompts_of(piece_llm.chat(LONG[:3], greedy(1), **options)) == [
            ids(LONG[:3], **options)
        ]
    assert piece_llm.chat([]) == []


def test_typed_control_tokens_stay_text(piece_llm):
    (result,) = piece_llm.chat([{"role": "user", "content": "a</s>b"}], greedy(1))
    assert result.prompt_token_ids.count(2) == 1  # the one that ends the turn


def test_a_round_trip_with_reasoning_and_a_function_as_the_tool(tmp_path, one_bucket):
    def weather(city: str):
        """Looks it up.

        Args:
            city: Where.
        """

    async def run(llm):
        messages = [{"role": "user", "content": "[two]"}]
        (first,) = await llm.chat(messages, tools=[weather])
        message = first.choices[0].message
        assert (message["reasoning_content"], message["content"]) == ("Two cities.", "Let me look.")
        calls = message["tool_calls"]
        cities = [json.loads(call["function"]["arguments"])["city"] for call in calls]
        assert cities == ["Paris", "Rome"]
        messages.append(message)
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": "[sunny]"} for c in calls]
        (second,) = await llm.chat(messages, tools=[weather])
        assert second.choices[0].message == {"role": "assistant", "content": "It is sunny."}
        prompt = llm._engine.tokenizer.decode(second.prompt_token_ids)
        assert prompt.startswith("weather: ['city']\nuser: [two]")
        assert '<think>Two cities.</think>Let me look.<tool_call>{"name": "weather"' in prompt

    model = tiny.reciter(tmp_path, SCRIPTS, TEMPLATE, ["<think>", "<tool_call>"])
    with AsyncLLM(
        model, **SMALL, generation_config="none", override_generation_config={"temperature": 0}
    ) as llm:
        asyncio.run(run(llm))


def test_a_forced_call_fits_its_schema(llm):
    tools, choice = [{"type": "function", "function": WEATHER}], {"function": {"name": "weather"}}
    (result,) = llm.chat(SHORT, SamplingParams(n=2, seed=0), tools=tools, tool_choice=choice)
    for each in result.choices:
        (call,) = each.message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), CITY)


@pytest.mark.parametrize(
    ("conversations", "options", "named"),
    [
        ("hello", {}, "conversations must be a list"),
        ([SHORT, []], {}, r"conversations\[1\]: messages is empty"),
        ([{"role": "human", "content": "a"}], {}, r"messages\[0\].role"),
        ([{"role": "user"}], {}, r"messages\[0\].content is required"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "text parts"),
        ([*SHORT, {"role": "tool", "content": {1, 2}}], {}, "is not JSON"),
        (SHORT, {"tools": [{"description": "a"}]}, r"tools\[0\].name"),
        (SHORT, {"tools": [lambda: 0]}, r"tools\[0\] has no schema"),
        (SHORT, {"tool_choice": "required"}, "tool_choice"),
        (SHORT, {"chat_template_kwargs": "a"}, "chat_template_kwargs"),
        (SHORT, {"lora": "a"}, "lora"),
    ],
)
def test_bad_input_names_its_field(llm, conversations, options, named):
    with pytest.raises(InvalidRequestError, match=named):
        llm.chat(conversations, **options)


def test_a_wrong_keyword_is_refused(llm, byte_model):
    with pytest.raises(TypeError, match="the nearest is 'tools'"):
        llm.chat(SHORT, tool=[])
    for wrong in {"tool_call_parser": "nobody"}, {"devices": ["cpu"]}:
        with pytest.raises(StartupError, match=next(iter(wrong))):
            LLM(byte_model, **wrong)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"return_dict": False},
        {"tokenize": False},
        {"return_tensors": "np"},
        {"return_tensors": "pt"},
        {"return_tensors": "pt", "return_dict": False},
    ],
    ids=str,
)
def test_whatever_apply_chat_template_returns_is_a_prompt(form, piece_llm, piece_reference):
    def render(messages):
        return piece_reference.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, **form
        )

    expected = [piece_reference.chat_ids(each) for each in (SHORT, LONG)]
    assert prompts_of(piece_llm.generate(render(SHORT), greedy(1))) == expected[:1]
    assert prompts_of(piece_llm.generate([render(SHORT), render(LONG)], greedy(1))) == expected
    assert prompts_of(piece_llm.generate(render([LONG, LONG]), greedy(1))) == expected[1:] * 2


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_loses_its_padding(side, piece_llm, piece_model, piece_reference):
    tokenizer = AutoTokenizer.from_pretrained(piece_model, pad_token="</s>", padding_side=side)
    batch = tokenizer.apply_chat_template(
        [SHORT, LONG], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    expected = [piece_reference.chat_ids(each) for each in (SHORT, LONG)]
    assert prompts_of(piece_llm.generate(batch, greedy(1))) == expected
    for wrong, named in ([batch], "holds 2 prompts"), (SHORT, "for messages, call chat"):
        with pytest.raises(InvalidRequestError, match=named):
            piece_llm.generate(wrong)


@pytest.mark.parametrize(
    ("use_tqdm", "terminal", "long", "shown"),
    [
        (None, True, True, True),
        (None, True, False, False),
        (None, False, True, False),
        (True, False, False, True),
        (False, True, True, False),
    ],
)
def test_progress_shows_on_a_terminal_once_a_call_is_long(
    use_tqdm, terminal, long, shown, llm, capsys, monkeypatch
):
    monkeypatch.setattr(collect, "LONG_CALL_SECONDS", 0 if long else 600)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    llm.generate(["a", "b"], greedy(2, n=3), use_tqdm=use_tqdm)
    printed = capsys.readouterr().err
    assert ("6/6" in printed and "tokens/s" in printed) == shown == bool(printed)
