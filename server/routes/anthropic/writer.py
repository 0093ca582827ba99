"""The reply of /v1/messages, whole or as its events, and Anthropic's error shape."""

import math
import uuid
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from ....engine.chat.turn import Change, ContentBlock
from ....engine.errors import GenerationError
from ....sampling.params import NO_LIMIT
from ...http.errors import ApiError, ContextFullError
from ...protocol.block_writer import BlockWriter, Frames
from ...service import Accepted, Service
from .body import MessagesBody

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _message_of(error: ApiError) -> str:
    """Anthropic's errors have no code, so clients know a full context by these opening words."""
    if not isinstance(error, ContextFullError):
        return error.message
    tokens, most = error.cause.prompt_tokens, error.cause.limit
    if tokens <= most:  # the prompt fits, but the reply does not
        most = max(0, most - error.cause.wanted)
    return f"prompt is too long: {tokens} tokens > {most} maximum; {error.cause.message}"


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    content = {"type": _ERROR_TYPES.get(error.status, kind), "message": _message_of(error)}
    return {"type": "error", "error": content}


def _content(block: ContentBlock, text: str) -> dict[str, Any]:
    match block.kind:
        case "text":
            return {"type": "text", "text": text}
        case "reasoning":  # clients send it back only if it is signed
            return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
        case "call":  # a call that was cut off keeps its finished members
            arguments = from_json(text or "{}", allow_partial=True)
            return {
                "type": "tool_use",
                "id": f"toolu_{block.id}",
                "name": block.name,
                "input": arguments,
            }


class MessagesWriter(BlockWriter):
    def __init__(self, wire: MessagesBody, accepted: Accepted, service: Service) -> None:
        super().__init__(
            accepted, service, stream=bool(wire.stream), with_ids=bool(wire.return_token_ids)
        )
        self._asked_tokens = math.inf if wire.max_tokens == NO_LIMIT else wire.max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._head["model"] = wire.model or service.names[0]

    def opening(self) -> Frames:
        message = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        yield {"type": "message_start", "message": self._head | message}

    def change(self, change: Change) -> Frames:
        block, place = change.block, {"index": change.block.index}
        if change.action == "open":
            yield {"type": "content_block_start", **place, "content_block": _content(block, "")}
        elif change.action == "add":
            kind, key = _DELTAS[block.kind]
            yield {
                "type": "content_block_delta",
                **place,
                "delta": {"type": kind, key: change.text},
            }
        else:
            if block.malformed:
                # The protocol cannot mark a block as bad, and a client would run the call.
                raise GenerationError("the model's tool call turned out malformed; try again")
            if block.kind == "reasoning":
                signature = {"type": "signature_delta", "signature": block.id}
                yield {"type": "content_block_delta", **place, "delta": signature}
            yield {"type": "content_block_stop", **place}

    def closing(self) -> Frames:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_frames(self, error: ApiError) -> Iterator[bytes]:
        return self.encode([error_body(error)])

    def whole(self) -> dict[str, Any]:
        content = [_content(block, block.text) for block in self.turn.blocks]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    def _ending(self) -> dict[str, Any]:
        turn, sequence = self.turn, None
        assert turn.last is not None
        if turn.cut_off:
            room = self.service.info.max_model_len - len(self.request.prompt)
            out_of_room = len(turn.token_ids) == room < self._asked_tokens
            reason = "model_context_window_exceeded" if out_of_room else "max_tokens"
        elif turn.calls_tools:
            reason = "tool_use"
        elif isinstance(turn.last.stop_reason, str):
            reason, sequence = "stop_sequence", turn.last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence, **self.extras()}

    def _usage(self) -> dict[str, int]:
        cached = self.request.cached_tokens
        return {
            "input_tokens": len(self.request.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.turn.token_ids),
        }
