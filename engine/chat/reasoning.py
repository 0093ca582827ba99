"""How a model is asked to reason, and the tags between which it does."""

from dataclasses import dataclass

from ...sampling.constraints import THINK_END, THINK_START
from .channels import ANALYSIS_HEADER, BOUNDARY, CHANNEL

ThinkTags = tuple[str, str]


@dataclass(frozen=True)
class ReasoningFormat:
    names: tuple[str, ...]  # the values of --reasoning-parser; variants of one format share them
    tags: ThinkTags
    signs: tuple[str, ...]  # a chat template that holds one of these uses the format
    markers: tuple[str, ...] = ()  # the parser must see these even if they are special
    answer_tags: ThinkTags | None = None  # around the text after a thought, which is trimmed
    anywhere: bool = False  # a thought may follow text, or come although thinking is off

    def matches(self, template: str) -> bool:
        return any(sign in template for sign in self.signs)


_THINK, _MISTRAL = (THINK_START, THINK_END), ("[THINK]", "[/THINK]")
_RESPONSE = "<response>", "</response>"
_GRANITE = "Here is my thought process:", "Here is my response:"
_PHI_4_MINI_REASONING = "Your name is Phi, an AI math expert"  # its template has no tags

THINK = ReasoningFormat(
    ("deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "olmo3", "qwen3"),
    _THINK,
    signs=(*_THINK, _PHI_4_MINI_REASONING),
    markers=_THINK,
)
HARMONY = ReasoningFormat(
    ("openai_gptoss",),
    (ANALYSIS_HEADER, BOUNDARY),
    signs=(f"{CHANNEL}analysis",),
)
# The first that matches a template is chosen.
REASONING_FORMATS = (
    HARMONY,
    ReasoningFormat(
        ("gemma4",),
        ("<|channel>thought", "<channel|>"),
        signs=("<|channel>",),
        markers=("<|channel>", "<channel|>"),
        anywhere=True,
    ),
    ReasoningFormat(("granite",), _THINK, ("".join(_RESPONSE),), _RESPONSE, answer_tags=_RESPONSE),
    THINK,
    ReasoningFormat(("mistral",), _MISTRAL, signs=_MISTRAL, markers=_MISTRAL),
    ReasoningFormat(("granite",), _GRANITE, signs=_GRANITE, answer_tags=("", "")),
)
REASONING_NAMES = tuple(sorted({name for each in REASONING_FORMATS for name in each.names}))


def choose_reasoning(parser: str, template: str) -> ReasoningFormat | None:
    """`parser` is the value of --reasoning-parser. The template chooses among its variants."""
    named = [each for each in REASONING_FORMATS if parser in ("auto", *each.names)]
    matching = next((each for each in named if each.matches(template)), None)
    return matching if parser in ("auto", "none") else matching or named[-1]


def split_thought(text: str, tags: ThinkTags) -> tuple[str, str]:
    """Splits an assistant's text after the reasoning that it opens with, if any.

    Some prompts write the first tag, so the last one also counts alone, where it starts a line.
    Elsewhere the text only mentions it.
    """
    thought, end, answer = text.partition(tags[1])
    opened = thought.lstrip().startswith(tags[0])
    closes_alone = tags[0] not in thought and thought[-1:] in "\n"
    return (thought + end, answer) if end and (opened or closes_alone) else ("", text)
