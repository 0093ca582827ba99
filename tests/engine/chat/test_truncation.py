import pytest

from tokenloom.engine.chat.conversation import Call, Conversation, Message
from tokenloom.engine.chat.truncation import drop_oldest_turns

ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
TURNS = "s0 u1 c2 t3 a4 u5 c6 t7 t8 c9 tA"


@pytest.mark.parametrize(
    ("room", "kept"),
    [
        (10, "s0 u5 c6 t7 t8 c9 tA"),
        (7, "s0 u5 c6 t7 t8 c9 tA"),
        (6, "s0 u5 c9 tA"),
        (1, "s0 u5 c9 tA"),
    ],
)
def test_the_instructions_and_the_task_stay_and_a_call_goes_with_its_results(room, kept):
    messages = [
        Message(ROLES[name[0]], name, calls=(Call("1", "f", "{}"),) * (name[0] == "c"))
        for name in TURNS.split()
    ]
    fitted = drop_oldest_turns(Conversation(messages), lambda each: len(each.messages) <= room)
    assert [message.text for message in fitted.messages] == kept.split()
