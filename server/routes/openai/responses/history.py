"""Puts a request's input after the stored turns that it follows, and resolves its references."""

import json
from collections.abc import Iterable, Sequence

from .....engine.chat.conversation import Message, join_assistant_turns
from .....sampling.errors import invalid
from ....protocol.base import required
from .items import Item
from .store import ResponseStore, size_of
from .tools import Toolbox, WireTool

MOST_REFERRED_CHARACTERS = 2**25  # a short reference may stand for a long item, many times over


class History:
    """The conversation so far, with the tools and options that its items set."""

    def __init__(
        self,
        previous_id: str | None,
        items: Sequence[Item],
        tools: Sequence[WireTool],
        store: ResponseStore,
    ) -> None:
        earlier = None if previous_id is None else store.get(previous_id, "previous_response_id")
        stored_settings = earlier.settings if earlier else ()
        settings = [
            *(("previous_response_id", Item(**json.loads(text))) for text in stored_settings),
            *((f"input[{i}]", item) for i, item in enumerate(items) if item.sets_options),
        ]
        self.settings = [item for _, item in settings]
        added = [
            (f"{path}.tools[{index}]", tool)
            for path, item in settings
            for index, tool in enumerate(item.tools or ())
        ]
        self.toolbox = Toolbox(tools, added)
        self.ignored = [*self.toolbox.ignored]
        self._store, self._referred_size = store, 0
        new = [m for i, item in enumerate(items) for m in self._read(item, f"input[{i}]")]
        self.messages = (*(earlier.history if earlier else ()), *join_items(new))

    def store(self, response_id: str, body: bytes, output: dict[str, Message]) -> None:
        """Keeps a response, whose `output` is by item id."""
        reply = join_assistant_turns([*output.values()]) or [Message("assistant")]
        dumps = (item.model_dump(by_alias=True, exclude_unset=True) for item in self.settings)
        settings = tuple(map(json.dumps, dumps))
        self._store.put(response_id, body, (*self.messages, *reply), output, settings)

    def _read(self, item: Item, path: str) -> list[Message]:
        if item.kind == "item_reference":
            return [self._refer(required(item.id, f"{path}.id"), path)]
        messages = item.to_messages(path, self.toolbox)
        if messages is None:
            self.ignored.append(f"input.{item.kind}")
        elif not messages and item.id and self._store.has_item(item.id):
            return [self._refer(item.id, path)]  # clients send reasoning back without its text
        return messages or []

    def _refer(self, item_id: str, path: str) -> Message:
        message = self._store.get_item(item_id, f"{path}.id")
        self._referred_size += size_of(message)
        if self._referred_size > MOST_REFERRED_CHARACTERS:
            raise invalid("input", f" refers to over {MOST_REFERRED_CHARACTERS:,} characters")
        return message


def join_items(messages: Iterable[Message]) -> list[Message]:
    """Joins the reasoning, text and calls of each assistant's turn, which come as items apart.

    Text that no call follows ends a turn, so two messages in a row stay two turns.
    """
    groups: list[list[Message]] = [[]]
    has_text = has_calls = False
    for message in messages:
        if message.role != "assistant" or (has_text and not has_calls and not message.calls):
            groups.append([])
            has_text = has_calls = False
        groups[-1].append(message)
        if message.role == "assistant":
            has_text, has_calls = has_text or bool(message.text), has_calls or bool(message.calls)
    return [turn for group in groups for turn in join_assistant_turns(group)]
