"""One chat turn on each protocol, through its own SDK, brought to one form."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Answer:
    text: str
    reasoning: str
    calls: list  # of (name, JSON text or object)
    ending: str  # stop, length or tools
    prompt_ids: list
    token_ids: list
    cached: int = field(compare=False)
    history: Any = field(compare=False)  # the turn, as its protocol's next request takes it
    call_ids: list = field(compare=False)

    @property
    def parsed_calls(self):
        return [(name, json.loads(a) if isinstance(a, str) else a) for name, a in self.calls]


def _extra(options):
    return {"temperature": 0, "return_token_ids": True} | options


class Chat:
    def ask(
        self,
        server,
        history,
        *,
        stream=False,
        system=None,
        tools=(),
        choice=None,
        schema=None,
        limit=200,
        parallel=True,
        **options,
    ):
        arguments = {"model": "m", "max_tokens": limit, "extra_body": _extra(options)}
        arguments["messages"] = [{"role": "system", "content": system}] * bool(system) + history
        if tools:
            arguments["tools"] = [{"type": "function", "function": tool} for tool in tools]
            named = {"type": "function", "function": {"name": choice}}
            arguments["tool_choice"] = (
                (choice or "auto") if choice in (None, "none", "required") else named
            )
            arguments["parallel_tool_calls"] = parallel
        if schema:
            arguments["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        if stream:
            with server.client.chat.completions.stream(
                stream_options={"include_usage": True}, **arguments
            ) as events:
                for _ in events:
                    pass
                reply = events.current_completion_snapshot
        else:
            reply = server.client.chat.completions.create(**arguments)
        (choice,) = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        reasoning = getattr(message, "reasoning_content", "")
        turn = {"role": "assistant", "content": message.content, "reasoning_content": reasoning}
        turn["tool_calls"] = [
            {
                "id": c.id,
                "type": "function",
                "function": c.function.model_dump(include={"name", "arguments"}),
            }
            for c in calls
        ]
        return Answer(
            message.content or "",
            reasoning,
            [(call.function.name, call.function.arguments) for call in calls],
            {"tool_calls": "tools"}.get(choice.finish_reason, choice.finish_reason),
            reply.prompt_token_ids,
            [None] * reply.usage.completion_tokens if stream else choice.token_ids,
            reply.usage.prompt_tokens_details.cached_tokens,
            [turn],
            [call.id for call in calls],
        )

    def results(self, answer, text):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id in answer.call_ids]


class Responses:
    def ask(
        self,
        server,
        history,
        *,
        stream=False,
        system=None,
        tools=(),
        choice=None,
        schema=None,
        limit=200,
        parallel=True,
        **options,
    ):
        arguments = {"model": "m", "input": history, "instructions": system}
        arguments |= {"max_output_tokens": limit, "extra_body": _extra(options)}
        if tools:
            arguments["tools"] = [{"type": "function", **tool} for tool in tools]
            named = {"type": "function", "name": choice}
            arguments["tool_choice"] = (
                (choice or "auto") if choice in (None, "none", "required") else named
            )
            arguments["parallel_tool_calls"] = parallel
        if schema:
            arguments["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        if stream:
            with server.client.responses.stream(**arguments) as events:
                events = list(events)
            reply = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert (events[0].type, events[-1].type) == (
                "response.created",
                f"response.{reply.status}",
            )
            for index, item in enumerate(reply.output):
                own = [event for event in events if getattr(event, "output_index", None) == index]
                assert (own[0].type, own[-1].type) == (
                    "response.output_item.added",
                    "response.output_item.done",
                )
                whole = item.arguments if item.type == "function_call" else item.content[0].text
                assert "".join(getattr(event, "delta", "") for event in own) == whole
        else:
            reply = server.client.responses.create(**arguments)
        calls = [
            item
            for item in reply.output
            if item.type == "function_call"
            and (item.status == "completed" or reply.status != "completed")
        ]
        return Answer(
            reply.output_text,
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            [(call.name, call.arguments) for call in calls],
            "length" if reply.status == "incomplete" else "tools" if calls else "stop",
            reply.prompt_token_ids,
            reply.token_ids,
            reply.usage.input_tokens_details.cached_tokens,
            [item.model_dump(exclude_none=True) for item in reply.output],
            [call.call_id for call in calls],
        )

    def results(self, answer, text):
        return [
            {"type": "function_call_output", "call_id": id, "output": text}
            for id in answer.call_ids
        ]


class Messages:
    def ask(
        self,
        server,
        history,
        *,
        stream=False,
        system=None,
        tools=(),
        choice=None,
        schema=None,
        limit=200,
        parallel=True,
        **options,
    ):
        arguments = {
            "model": "m",
            "messages": history,
            "max_tokens": limit,
            "extra_body": _extra(options),
        }
        arguments |= {"system": system} if system else {}
        if tools:
            arguments["tools"] = [
                {
                    "input_schema" if key == "parameters" else key: value
                    for key, value in tool.items()
                }
                for tool in tools
            ]
            kinds = {None: {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
            arguments["tool_choice"] = kinds.get(choice, {"type": "tool", "name": choice})
            arguments["tool_choice"] |= {} if parallel else {"disable_parallel_tool_use": True}
        if schema:
            arguments["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if stream:
            with server.anthropic.messages.stream(**arguments) as events:
                (extras,) = [event.delta for event in events if event.type == "message_delta"]
                reply = events.get_final_message()
        else:
            reply = extras = server.anthropic.messages.create(**arguments)
        usage, calls = reply.usage, [block for block in reply.content if block.type == "tool_use"]
        assert usage.input_tokens + usage.cache_read_input_tokens == len(extras.prompt_token_ids)
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            {"end_turn": "stop", "max_tokens": "length", "tool_use": "tools"}[reply.stop_reason],
            extras.prompt_token_ids,
            extras.token_ids,
            usage.cache_read_input_tokens,
            [
                {
                    "role": "assistant",
                    "content": [b.model_dump(exclude_none=True) for b in reply.content],
                }
            ],
            [call.id for call in calls],
        )

    def results(self, answer, text):
        blocks = [
            {"type": "tool_result", "tool_use_id": id, "content": text} for id in answer.call_ids
        ]
        return [{"role": "user", "content": blocks}]


PROTOCOLS = {"chat": Chat(), "responses": Responses(), "messages": Messages()}


def user(text):
    return [{"role": "user", "content": text}]
