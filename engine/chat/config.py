"""The settings of chat, which are flags of the server and keywords of `LLM`."""

from dataclasses import dataclass

from ...sampling.checks import BOOLEAN, OneOf
from ..settings import setting
from .formats import PARSER_NAMES
from .reasoning import REASONING_NAMES


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    tool_call_parser: str = setting(
        "auto",
        OneOf(("auto", *PARSER_NAMES)),
        "how the model writes tool calls (default: as its template suggests)",
        group="chat",
    )
    reasoning_parser: str = setting(
        "auto",
        OneOf(("auto", "none", *REASONING_NAMES)),
        "how the model marks its reasoning (default: as its template suggests)",
        group="chat",
    )
    allow_special_tokens: bool = setting(
        False,
        BOOLEAN,
        "read control tokens typed in user and tool text as tokens (default: as text)",
        group="chat",
    )
