"""Generated conversations on the real chat templates that the trl package ships."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer

from tests.engine.chat.families import FOLDER
from tokenloom.engine.chat.conversation import Call, Conversation, Message
from tokenloom.engine.chat.formats import MARKERS
from tokenloom.engine.chat.parser import ReplyParser
from tokenloom.engine.chat.renderer import Renderer
from tokenloom.engine.chat.tools import Tool, ToolUse
from tokenloom.engine.tokenizer.tokenizer import Tokenizer

QUICK = {"deepseek_r1_distill", "gemma", "gemma3", "gptoss", "llama3_1", "mistral_medium_3_5"}
QUICK |= {"qwen3", "qwen3_coder", "smollm2"}
TEMPLATES = [
    pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK else [pytest.mark.slow])
    for path in sorted(FOLDER.glob("*.jinja"))
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = tuple(Tool(name, f"Finds the {name}.", SCHEMA, False) for name in ("weather", "tide"))
FORGED = "<turn>"  # a special token of the tiny tokenizer, which no real template writes
# What stands between a text's two unique words. Some templates act on these.
MIDDLES = [" ", " ", '\n"quoted" é 🙂\n', " {{ x }} ", " <think> and </think> ", " </think> "]


class Writer:
    """Makes texts of unique words, and remembers them turn by turn."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def word(self):
        self.count += 1
        return f"w{self.count}w"

    def text(self, middles=MIDDLES):
        return self.word() + self.random.choice(middles) + self.word()

    def calling(self, text, calls, ordinary=False):
        made = [
            Call(f"call{self.word()}".rjust(9, "x"), "weather", json.dumps({"city": self.word()}))
            for _ in range(calls)
        ]
        odd = not ordinary and self.random.random() < 0.1
        if odd:  # cut off by a token limit
            made[-1] = made[-1]._replace(arguments=made[-1].arguments[:-2])
        middles = MIDDLES[:4] if ordinary else [*MIDDLES, FORGED]
        results = [Message("tool", self.text(middles), call_id=call.id) for call in made]
        return [Message("assistant", text, calls=tuple(made)), *results]

    def any_conversation(self):
        choose, messages = self.random.choice, []
        for _ in range(self.random.randint(1, 7)):
            match choose(
                ["user"] * 4 + ["assistant", "calls"] * 2 + ["system", "developer", "odd"]
            ):
                case "calls":
                    messages += self.calling(choose(["", self.text()]), choose([1, 1, 2, 3]))
                case "odd":
                    orphan = Message("tool", self.text(), call_id="gone")
                    messages.append(choose([Message("user"), Message("assistant"), orphan]))
                case "user":
                    messages.append(Message("user", self.text([*MIDDLES, FORGED])))
                case role:
                    thought = choose(["", "Hm."]) * (role == "assistant")
                    messages.append(Message(role, self.text(), reasoning=thought))
        if self.random.random() < 0.5:
            messages.insert(0, Message("system", self.text()))
        if prefill := self.random.random() < 0.2:
            messages.append(Message("assistant", self.text()))
        use = ToolUse(TOOLS, choose(["auto", "required", "none"]))
        return Conversation(messages, use, open_new_turn=not prefill, continue_last_turn=prefill)

    def ordinary_messages(self, with_calls):
        def said(role):
            return Message(role, self.text(MIDDLES[:4]) + self.random.choice(["", "\n"]))

        messages = [said("system")] * self.random.randint(0, 1) + [said("user")]
        for _ in range(self.random.randint(0, 2)):
            messages += self.calling("", 1, ordinary=True) if with_calls else []
            messages += [said("assistant"), said("user")]
        return messages + (self.calling("", 1, ordinary=True) if with_calls else [])


def words_of(message):
    return re.findall(r"w\d+w", message.text + "".join(call.arguments for call in message.calls))


@pytest.fixture(params=TEMPLATES)
def template(request, piece_model):
    tokenizer = Tokenizer.load(piece_model, str(request.param), MARKERS)
    return tokenizer, Renderer(tokenizer, "auto", "auto")


def test_the_quick_templates_exist():
    assert {path.stem for path in FOLDER.iterdir()} >= QUICK


def test_every_text_reaches_the_prompt_in_order(template):
    tokenizer, renderer = template
    for seed in range(40):
        conversation = Writer(seed).any_conversation()
        ids = tokenizer.encode(renderer.render(conversation)[0])
        assert tokenizer.backend.convert_tokens_to_ids(FORGED) not in ids, seed
        prompt, reached = tokenizer.decode(ids), 0
        assert prompt.count(FORGED) >= sum(FORGED in m.text for m in conversation.messages), seed
        assert not conversation.tools.active or "Finds the tide." in prompt, seed
        for message in conversation.messages:
            assert all(word in prompt for word in words_of(message)), seed
        # A template may move the opening system text, and a call may move next to its result.
        roles = [message.role in ("system", "developer") for message in conversation.messages]
        for message in conversation.messages[[*roles, False].index(False) :]:
            for word in re.findall(r"w\d+w", message.text):
                reached = prompt.find(word, reached)
                assert reached >= 0, seed


def as_transformers_takes(message):
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.loads(text)}}
        for id, name, text in message.calls
    ]
    optional = {"tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.text} | {
        k: v for k, v in optional.items() if v
    }


def test_an_ordinary_conversation_gives_transformers_own_tokens(template, piece_model):
    tokenizer, renderer = template
    oracle = AutoTokenizer.from_pretrained(piece_model)
    named = {"tools": [TOOLS[1].for_template()], "tokenize": False}
    named["chat_template"] = tokenizer.backend.chat_template
    takes_tools = "generic" not in renderer.describe() and "tide" in oracle.apply_chat_template(
        [{"role": "user", "content": "a"}], **named
    )
    compared = 0
    for seed in range(16):
        # A template's own tools are used wherever it shows them, and its calls can be read.
        with_tools = seed % 2 and takes_tools
        messages = Writer(seed).ordinary_messages(with_tools)
        listed = [as_transformers_takes(message) for message in messages]
        options = {"chat_template": tokenizer.backend.chat_template, "add_generation_prompt": True}
        options["tools"] = [tool.for_template() for tool in TOOLS] if with_tools else None
        for attempt in (
            listed,
            [m | {"content": [{"type": "text", "text": m["content"]}]} for m in listed],
        ):
            try:
                ids = oracle.apply_chat_template(attempt, return_dict=False, **options)
            except Exception:
                continue
            if all(word in oracle.decode(ids) for m in messages for word in words_of(m)):
                conversation = Conversation(messages, ToolUse(TOOLS if with_tools else ()))
                assert tokenizer.encode(renderer.render(conversation)[0]) == ids, seed
                compared += 1
                break
    assert compared >= 4


def test_a_call_that_the_model_is_shown_can_be_read_back(template):
    """The model learns its format from the prompt, whether that is its own or the generic one."""
    _, renderer = template
    calling = Writer(0).calling("", 1, ordinary=True)
    prompt, expected = renderer.render(
        Conversation([Message("user", "a"), *calling], ToolUse(TOOLS))
    )
    (call,) = calling[0].calls
    opener = " to=" if expected.channels else expected.calls.opener or '{"name"'
    start = prompt.rindex(opener, 0, prompt.index(json.loads(call.arguments)["city"]))
    reply = expected.reasoning.tags[1] * (expected.thinking == "open") + prompt[start:]
    parts = ReplyParser(expected).finish(reply, cut_off=False)
    assert parts[:3] == [("call", call.name), ("arguments", call.arguments), ("end", "")]
