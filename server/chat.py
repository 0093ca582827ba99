"""A conversation in no protocol's form, and its rendering as a prompt."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from ..engine.errors import first_line
from ..engine.tokenizer import Tokenizer
from ..sampling.errors import InvalidRequestError


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]  # as chat templates take them
    template_variables: dict[str, Any] = field(default_factory=dict)
    open_new_turn: bool = True
    continue_last_turn: bool = False


def render(conversation: Conversation, tokenizer: Tokenizer | None) -> str:
    """The prompt, with any BOS that the template writes: it is tokenised with none added."""
    if tokenizer is None or not tokenizer.has_chat_template:
        message = (
            "messages need a chat template, and this model has none; serve it with --chat-template"
        )
        raise InvalidRequestError("messages", message)
    # These would not be template variables: they would steer transformers, or swap the template.
    reserved = {"messages", *inspect.signature(tokenizer.backend.apply_chat_template).parameters}
    if clash := sorted(reserved & conversation.template_variables.keys()):
        message = f"chat_template_kwargs may not set {clash[0]}"
        raise InvalidRequestError("chat_template_kwargs", message)
    messages = conversation.messages
    if not any(quoted in str(tokenizer.backend.chat_template) for quoted in _DEVELOPER):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    try:
        return tokenizer.render(
            messages,
            add_generation_prompt=conversation.open_new_turn,
            continue_final_message=conversation.continue_last_turn,
            **conversation.template_variables,
        )
    except Exception as error:  # a template is a program, and may raise anything
        message = f"the chat template refused these messages: {first_line(error)}"
        raise InvalidRequestError("messages", message) from None


_DEVELOPER = ('"developer"', "'developer'")
