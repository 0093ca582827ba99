"""Drops a conversation's oldest turns until the rest fits."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from .conversation import Conversation


def drop_oldest_turns(
    conversation: Conversation, fits: Callable[[Conversation], bool]
) -> Conversation:
    """Returns the longest shorter ending that fits, or else the shortest.

    The opening system turns and the last user turn always stay, and a call goes with its results.
    """
    messages = conversation.messages
    roles = [message.role for message in messages]
    first = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), 0)
    last_user = max((i for i, role in enumerate(roles) if role == "user"), default=-1)
    cuts = [
        index
        for index, role in enumerate(roles)
        if index > first and (role == "user" or (role == "assistant" and index > last_user))
    ]

    def starting_at(cut: int) -> Conversation:
        task = [messages[last_user]] if 0 <= last_user < cut else []
        return replace(conversation, messages=[*messages[:first], *task, *messages[cut:]])

    if not cuts:
        return conversation
    found = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(starting_at(cut)))
    return starting_at(cuts[found])
