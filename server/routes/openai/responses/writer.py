"""The reply of /v1/responses, whole or as its events."""

import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import Response

from .....engine.chat.conversation import Call, Message
from .....engine.chat.reader import strict_json
from .....engine.chat.turn import Change, ContentBlock
from .....engine.events import Event
from ....http.encoding import to_json
from ....http.errors import ApiError, error_body
from ....protocol.block_writer import BlockWriter, Frames, named_frame
from ....protocol.custom_tools import InputReader, input_of
from ....protocol.sampling_fields import token_limit
from ....service import Accepted, Service
from ..logprobs import chat_logprobs, token_names
from .body import ResponsesBody
from .history import History
from .tools import ToolChoice

_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
_STREAMS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


def refusal_stream(error: ApiError) -> Response:
    """A stream that only says why there is no response."""
    cause = {"code": error.code, "message": error.message}
    response = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "status": "failed"}
    frame = {"type": "response.failed", "response": response | {"output": [], "error": cause}}
    return Response(named_frame(frame | {"sequence_number": 0}), media_type="text/event-stream")


def _as_message(block: ContentBlock) -> Message:
    if block.kind == "call":
        return Message("assistant", calls=(Call(f"call_{block.id}", block.name, block.text),))
    return (
        Message("assistant", block.text)
        if block.kind == "text"
        else Message("assistant", reasoning=block.text)
    )


class ResponsesWriter(BlockWriter):
    def __init__(
        self, wire: ResponsesBody, accepted: Accepted, service: Service, history: History
    ) -> None:
        super().__init__(
            accepted, service, stream=bool(wire.stream), with_ids=bool(wire.return_token_ids)
        )
        self._wire, self._history = wire, history
        self._input = InputReader()  # of the custom call that is open
        use = wire.tool_use(history)
        only = use.callable[0].name if use.mode == "required" and len(use.callable) == 1 else None
        self._forced_custom = only if only and history.toolbox.type_of(only) == "custom" else None
        self._id, self._created = f"resp_{uuid.uuid4().hex}", int(time.time())
        self._sequence = itertools.count()

    def encode(self, frames: Frames) -> Iterator[bytes]:
        return super().encode(frame | {"sequence_number": next(self._sequence)} for frame in frames)

    def opening(self) -> Frames:
        for name in "created", "in_progress":
            yield {"type": f"response.{name}", "response": self._response("in_progress")}

    def change(self, change: Change) -> Frames:
        block = change.block
        if block.kind == "text" and self._forced_custom:
            return
        place = {"output_index": block.index}
        inside = place | {"item_id": self._item_id(block)}
        inside |= {} if block.kind == "call" else {"content_index": 0}
        kind = self._kind(block)
        stream = f"response.{_STREAMS.get(kind)}"
        if change.action == "open":
            yield {
                "type": "response.output_item.added",
                **place,
                "item": self._item(block, done=False),
            }
            if block.kind != "call":
                part = self._part(block, "", ())
                yield {"type": "response.content_part.added", **inside, "part": part}
        elif kind == "tool_search":  # its arguments are an object, so they have no deltas
            if change.action == "close":
                item = self._item(block, done=True)
                yield {"type": "response.output_item.done", **place, "item": item}
        elif kind == "custom":
            is_done = change.action == "close"
            if delta := self._input.finish() if is_done else self._input.feed(change.text):
                yield {"type": f"{stream}.delta", **inside, "delta": delta}
            if is_done:
                self._input, item = InputReader(), self._item(block, done=True)
                yield {"type": f"{stream}.done", **inside, "input": item["input"]}
                yield {"type": "response.output_item.done", **place, "item": item}
        elif change.action == "add":
            scores = (
                {"logprobs": self._logprobs(change.events) or []} if block.kind == "text" else {}
            )
            yield {"type": f"{stream}.delta", **inside, "delta": change.text, **scores}
        else:
            item = self._item(block, done=True)
            if block.kind == "call":
                yield {
                    "type": f"{stream}.done",
                    **inside,
                    "name": item["name"],
                    "arguments": block.text,
                }
            else:
                (part,) = item["content"]
                scores = {"logprobs": part["logprobs"] or []} if block.kind == "text" else {}
                yield {"type": f"{stream}.done", **inside, "text": block.text, **scores}
                yield {"type": "response.content_part.done", **inside, "part": part}
            yield {"type": "response.output_item.done", **place, "item": item}

    def closing(self) -> Frames:
        if block := self._add_unbegun_call():
            yield from self.change(Change("open", block))
            yield from self.change(Change("close", block))
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def error_frames(self, error: ApiError) -> Iterator[bytes]:
        flat = {"code": error.code, "message": error.message, "param": error.field}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return self.encode(
            [
                *(self.opening() if self.turn.last is None else ()),
                {"type": "error", **flat, **error_body(error)},  # the SDK raises on the second form
                {"type": "response.failed", "response": failed},
            ]
        )

    def whole(self) -> dict[str, Any]:
        self._add_unbegun_call()
        turn, prompt_tokens = self.turn, len(self.request.prompt)
        response = self._response("incomplete" if turn.cut_off else "completed") | self.extras()
        response["output"] = [self._item(block, done=True) for block in turn.blocks]
        response["usage"] = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self.request.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(turn.token_ids),
            "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
            "total_tokens": prompt_tokens + len(turn.token_ids),
        }
        if self._wire.store is not False:
            output = {self._item_id(block): _as_message(block) for block in turn.blocks}
            self._history.store(self._id, to_json(response), output)
        return response

    def _add_unbegun_call(self) -> ContentBlock | None:
        """Stands for a forced custom call that the token limit cut before its input.

        The tool is known, and no input is still text, where no arguments would not be JSON. Any
        text of such a reply is the start of the call's markup.
        """
        turn = self.turn
        if not self._forced_custom or not turn.cut_off or turn.of_kind("call"):
            return None
        thoughts = turn.of_kind("reasoning")
        block = ContentBlock("call", len(thoughts), self._forced_custom, whole=False)
        turn.blocks = [*thoughts, block]
        return block

    def _response(self, status: str) -> dict[str, Any]:
        wire, params, choice = self._wire, self.request.params, self._wire.tool_choice
        text = (
            wire.text
            and wire.text.format
            and wire.text.format.model_dump(by_alias=True, exclude_none=True)
        )
        if text and text["type"] == "json_schema":
            text.setdefault("name", "response")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "model": wire.model or self.service.names[0],
            "output": [],
            "usage": None,
            "instructions": wire.instructions,
            "previous_response_id": wire.previous_response_id,
            "store": wire.store is not False,
            "metadata": wire.metadata or {},
            "max_output_tokens": token_limit("max_output_tokens", wire.max_output_tokens),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": params.top_logprobs,
            "text": {"format": text or {"type": "text"}},
            "tools": [tool.echo() for tool in wire.tools or () if not tool.is_hosted],
            "tool_choice": choice.echo() if isinstance(choice, ToolChoice) else choice or "auto",
            "parallel_tool_calls": wire.parallel_tool_calls is not False,
            "truncation": wire.truncation or "disabled",
        }

    def _kind(self, block: ContentBlock) -> str:
        """A call's kind is the type of its tool."""
        return self._history.toolbox.type_of(block.name) if block.kind == "call" else block.kind

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{block.id}"

    def _item(self, block: ContentBlock, *, done: bool) -> dict[str, Any]:
        status = "in_progress" if not done else "completed" if block.whole else "incomplete"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {"call_id": f"call_{block.id}"} | self._call(block, block.text * done)
        content = [self._part(block, block.text, block.events)] if done else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        return item | {"type": "reasoning", "summary": [], "content": content}

    def _call(self, block: ContentBlock, arguments: str) -> dict[str, Any]:
        namespace, name = self._history.toolbox.address(block.name)
        address = {"name": name} | ({"namespace": namespace} if namespace else {})
        match self._kind(block):
            case "custom":
                return {"type": "custom_tool_call", **address, "input": input_of(arguments)}
            case "tool_search":
                query = strict_json(arguments) or {}
                return {"type": "tool_search_call", "execution": "client", "arguments": query}
            case _:
                return {"type": "function_call", **address, "arguments": arguments}

    def _part(self, block: ContentBlock, text: str, events: Sequence[Event]) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": [],
            "logprobs": self._logprobs(events),
        }

    def _logprobs(self, events: Sequence[Event]) -> Any:
        """Returns None if the logprobs failed. The text goes out all the same."""
        if self.request.params.top_logprobs is None:
            return []
        if not all(event.packed_logprobs for event in events):
            return None
        names = token_names(self.service.tokenizer)
        return self.service.logprobs_or_null(lambda: chat_logprobs(events, names)["content"])
