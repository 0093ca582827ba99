"""Recent responses, in memory, for `previous_response_id`."""

import reprlib
import threading
from collections import OrderedDict
from typing import NamedTuple

from .....engine.chat.conversation import Message
from ....http.errors import ApiError

MOST_RESPONSES = 4096
MOST_CHARACTERS = 128 * 2**20
_MESSAGE_OVERHEAD = 200


class Stored(NamedTuple):
    body: str
    history: tuple[Message, ...]  # with the reply, and without the instructions
    size: int


class ResponseStore:
    """Each entry is charged for its whole history, since it may outlive those that share it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()  # least recently used first
        self._size = 0
        self._lock = threading.Lock()

    def put(self, key: str, body: str, history: tuple[Message, ...]) -> None:
        size = len(body) + sum(map(_size_of, history))
        if size > MOST_CHARACTERS:
            return
        with self._lock:
            self._entries[key] = Stored(body, history, size)
            self._size += size
            while len(self._entries) > MOST_RESPONSES or self._size > MOST_CHARACTERS:
                self._size -= self._entries.popitem(last=False)[1].size

    def get(self, key: str, field: str) -> Stored:
        with self._lock:
            if key not in self._entries:
                raise _not_found(key, field)
            self._entries.move_to_end(key)
            return self._entries[key]

    def delete(self, key: str) -> None:
        with self._lock:
            if key not in self._entries:
                raise _not_found(key, "response_id")
            self._size -= self._entries.pop(key).size


def _size_of(message: Message) -> int:
    texts = [message.text, message.reasoning, message.call_id or ""]
    return _MESSAGE_OVERHEAD + sum(
        map(len, texts + [text for call in message.calls for text in call])
    )


def _not_found(key: str, field: str) -> ApiError:
    message = f"{field}: {reprlib.repr(key)} is not stored; only recent responses are kept"
    return ApiError(404, message, field, "response_not_found")
