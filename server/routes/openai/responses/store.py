"""Recent responses, in memory, for `previous_response_id` and item references."""

import reprlib
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from .....engine.chat.conversation import Message
from ....http.errors import ApiError

MOST_RESPONSES = 4096
MOST_CHARACTERS = 128 * 2**20
_MESSAGE_OVERHEAD = 200


class Stored(NamedTuple):
    body: bytes
    history: tuple[Message, ...]  # with the reply, and without the instructions
    output: Mapping[str, Message]  # by item id
    settings: tuple[str, ...]  # as JSON, the items of the history that set tools or options
    size: int


class ResponseStore:
    """Each entry is charged for its whole history, since it may outlive those that share it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()  # least recently used first
        self._owners: dict[str, str] = {}  # for each output item, its response
        self._size = 0
        self._lock = threading.Lock()

    def put(
        self,
        key: str,
        body: bytes,
        history: tuple[Message, ...],
        output: Mapping[str, Message] | None = None,
        settings: tuple[str, ...] = (),
    ) -> None:
        output = output or {}
        size = sum(map(len, (body, *settings))) + sum(map(size_of, (*history, *output.values())))
        if size > MOST_CHARACTERS:
            return
        with self._lock:
            self._entries[key] = Stored(body, history, output, settings, size)
            self._owners |= dict.fromkeys(output, key)
            self._size += size
            while len(self._entries) > MOST_RESPONSES or self._size > MOST_CHARACTERS:
                self._remove(next(iter(self._entries)))

    def get(self, key: str, field: str) -> Stored:
        with self._lock:
            if key not in self._entries:
                raise _not_found(key, field)
            self._entries.move_to_end(key)
            return self._entries[key]

    def has_item(self, item_id: str) -> bool:
        return item_id in self._owners

    def get_item(self, item_id: str, field: str) -> Message:
        with self._lock:
            if (key := self._owners.get(item_id)) is None:
                message = (
                    f"{field}: the item {item_id[:64]!r} is not stored; only the output of recent "
                    "responses is kept, so send the item itself"
                )
                raise ApiError(404, message, field, "item_not_found")
            self._entries.move_to_end(key)
            return self._entries[key].output[item_id]

    def delete(self, key: str) -> None:
        with self._lock:
            if key not in self._entries:
                raise _not_found(key, "response_id")
            self._remove(key)

    def _remove(self, key: str) -> None:
        entry = self._entries.pop(key)
        self._size -= entry.size
        for item_id in entry.output:
            del self._owners[item_id]


def size_of(message: Message) -> int:
    texts = [message.text, message.reasoning, message.call_id or ""]
    return _MESSAGE_OVERHEAD + sum(
        map(len, texts + [text for call in message.calls for text in call])
    )


def _not_found(key: str, field: str) -> ApiError:
    message = f"{field}: {reprlib.repr(key)} is not stored; only recent responses are kept"
    return ApiError(404, message, field, "response_not_found")
