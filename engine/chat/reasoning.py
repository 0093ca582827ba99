"""How a model is asked to reason, and the tags between which it does."""

from typing import Any

from ...sampling.constraints import THINK_END, THINK_START

ThinkTags = tuple[str, str]
THINK: ThinkTags = THINK_START, THINK_END
# The keys are the values of --reasoning-parser.
REASONING_FORMATS: dict[str, ThinkTags] = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "mistral": ("[THINK]", "[/THINK]"),
}


def choose_think_tags(parser: str, template: str) -> ThinkTags | None:
    if parser != "auto":
        return REASONING_FORMATS.get(parser)
    used = (tags for tags in REASONING_FORMATS.values() if any(tag in template for tag in tags))
    return next(used, None)


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The template variables that carry a reasoning effort."""
    return (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )


def split_thought(text: str, tags: ThinkTags) -> tuple[str, str]:
    """Splits an assistant's text after the reasoning that it opens with, if any.

    Some prompts write the first tag, so the last one also counts alone, where it starts a line.
    Elsewhere the text only mentions it.
    """
    thought, end, answer = text.partition(tags[1])
    opened = thought.lstrip().startswith(tags[0])
    closes_alone = tags[0] not in thought and thought[-1:] in "\n"
    return (thought + end, answer) if end and (opened or closes_alone) else ("", text)
