"""JSON schemas of the replies, for the OpenAPI document. A test holds real replies to them."""

from typing import Any

Schema = dict[str, Any]


def _of(kinds: str, description: str) -> Schema:
    return {"type": kinds.split(), "description": description}


def _object(description: str, **properties: Schema) -> Schema:
    return _of("object", description) | {"properties": properties}


def _list(description: str, items: Schema) -> Schema:
    return _of("array", description) | {"items": items}


def _text(description: str) -> Schema:
    return _of("string", description)


def _count(description: str) -> Schema:
    return _of("integer", description)


def _ids(description: str) -> Schema:
    return _list(description, {"type": "integer"})


_CAUSE = {"type": _text("The kind of error."), "message": _text("What was wrong, and what to do.")}
ERROR = _object(
    "OpenAI's error shape.",
    error=_object(
        "The error.",
        **_CAUSE,
        param=_of("string null", "The field at fault."),
        code=_of("string null", "A name for the error, if it has one."),
    ),
)
ANTHROPIC_ERROR = _object(
    "Anthropic's error shape.", type=_text("Always error."), error=_object("The error.", **_CAUSE)
)

_HEAD = {"id": _text("Unique to this reply."), "model": _text("The name that was asked for.")}
_KIND = _text("The kind of object.")
_CACHED = _count("Prompt tokens found in the prefix cache.")
_OUTPUT_IDS = {"token_ids": _ids("The output, with return_token_ids.")}
_PROMPT_IDS = {"prompt_token_ids": _ids("The prompt, with return_token_ids.")}
_PROMPT_FIELDS = _PROMPT_IDS | {
    "prompt_logprobs": _of("array null", "For each prompt token, by id.")
}
_VERSION = {"weight_version": _of("integer string", "Of the weights that made the last token.")}
_EXTRAS = _PROMPT_IDS | _OUTPUT_IDS | _VERSION
_EXTRAS["finish_reason"] = _text("Only there if it is repetition or abort.")
_ARGUMENTS, _TOOL = _text("As JSON text."), _text("The tool's name.")
_INPUT = _text("A custom tool's text.")


def _choices(description: str, extra: dict[str, Schema], **choice: Schema) -> Schema:
    one = _object(
        "A choice.",
        index=_count("Counting through each prompt's choices in turn."),
        finish_reason=_text("stop, length, repetition, abort or tool_calls."),
        stop_reason=_of("string integer null", "The stop string or id, or repetition_detected."),
        logprobs=_of("object null", "In OpenAI's form; null if not asked for, or if they failed."),
        drafted=_list("With return_drafted.", _of("boolean", "Whether that token was a draft.")),
        **_OUTPUT_IDS,
        **_VERSION,
        **choice,
    )
    usage = _object(
        "Token counts.",
        prompt_tokens=_count("Of all prompts."),
        completion_tokens=_count("Of all choices."),
        total_tokens=_count("Their sum."),
        prompt_tokens_details=_object("About the prompt.", cached_tokens=_CACHED),
    )
    fields = {"object": _KIND, "created": _count("Unix time."), "usage": usage, **_HEAD, **extra}
    return _object(description, choices=_list("The choices.", one), **fields, **_VERSION)


_CHAT_CALL = _object(
    "A call.",
    id=_text("For its result."),
    type=_KIND,
    function=_object("What is called.", name=_TOOL, arguments=_ARGUMENTS),
    custom=_object("In place of function, for a custom tool.", name=_TOOL, input=_INPUT),
)
_CHAT_MESSAGE = _object(
    "The reply.",
    role=_text("Always assistant."),
    content=_of("string null", "The text; null if there are only calls."),
    refusal=_of("null", "Always null."),
    reasoning_content=_text("What the model thought first."),
    reasoning=_text("As reasoning_content."),
    tool_calls=_list("The calls that it makes.", _CHAT_CALL),
)
_ITEM = _object(
    "A message, reasoning or a call.",
    id=_text("Unique to this item."),
    type=_KIND,
    status=_text("completed or incomplete."),
    role=_text("Always assistant."),
    content=_of("array", "One part, with the text and its logprobs."),
    summary=_of("array", "Always empty."),
    call_id=_text("For the call's output."),
    name=_TOOL,
    namespace=_text("The tool's namespace, if it has one."),
    input=_INPUT,
    arguments=_ARGUMENTS,
)
_ECHOED = {
    "instructions": "string null",
    "previous_response_id": "string null",
    "store": "boolean",
    "metadata": "object",
    "max_output_tokens": "integer null",
    "temperature": "number",
    "top_p": "number",
    "top_logprobs": "integer null",
    "text": "object",
    "tools": "array",
    "tool_choice": "string object",
    "parallel_tool_calls": "boolean",
    "truncation": "string",
}
_RESPONSE = _object(
    "A response.",
    **_HEAD,
    object=_KIND,
    created_at=_count("Unix time."),
    status=_text("completed or incomplete."),
    error=_of("null", "Set only in a stream's response.failed."),
    incomplete_details=_of("object null", "Why it is incomplete."),
    output=_list("The items, in order.", _ITEM),
    usage=_of("object", "Input, cached, output and reasoning token counts."),
    **{name: _of(kinds, "As it applied to the request.") for name, kinds in _ECHOED.items()},
    **_EXTRAS,
)
_BLOCK = _object(
    "Text, thinking or a tool use.",
    type=_KIND,
    text=_text("A text's."),
    thinking=_text("What the model thought first."),
    signature=_text("Opaque."),
    id=_text("For the tool's result."),
    name=_TOOL,
    input=_of("object", "The tool's arguments."),
)
_MESSAGE = _object(
    "A message.",
    **_HEAD,
    type=_KIND,
    role=_text("Always assistant."),
    content=_list("The blocks, in order.", _BLOCK),
    stop_reason=_text("end_turn, stop_sequence, tool_use, max_tokens or the context's end."),
    stop_sequence=_of("string null", "The one that ended it."),
    usage=_of("object", "input_tokens plus cache_read_input_tokens is the whole prompt."),
    **_EXTRAS,
)
_GENERATED = _object(
    "A result.",
    text=_text("The output."),
    output_ids=_ids("The output."),
    index=_count("Its place, in a list of results."),
    meta_info=_object(
        "About the result.",
        id=_HEAD["id"],
        prompt_tokens=_count("In the prompt."),
        completion_tokens=_count("In the output."),
        cached_tokens=_CACHED,
        finish_reason=_of("object", "Its type is stop, length, repetition or abort."),
        **_VERSION,
        **{
            f"{side}_{kind}_logprobs": _of("array null", f"{what} of each {side} token.")
            for side in ("input", "output")
            for kind, what in (("token", "The logprob and id"), ("top", "The alternatives"))
        },
    ),
)

BY_ROUTE: dict[tuple[str, str], Schema] = {
    ("post", "/v1/chat/completions"): _choices(
        "A chat reply.", _PROMPT_FIELDS, message=_CHAT_MESSAGE
    ),
    ("post", "/v1/completions"): _choices(
        "A completion.", {}, text=_text("The output."), **_PROMPT_FIELDS
    ),
    ("post", "/v1/responses"): _RESPONSE,
    ("get", "/v1/responses/{response_id}"): _RESPONSE,
    ("post", "/v1/messages"): _MESSAGE,
    ("post", "/v1/messages/count_tokens"): _object(
        "A count.", input_tokens=_count("In the prompt.")
    ),
    ("post", "/generate"): {
        "anyOf": [_GENERATED, _list("For several prompts or choices.", _GENERATED)]
    },
    ("post", "/tokenize"): _object(
        "The tokens.",
        tokens=_ids("Their ids."),
        token_strs=_of("array null", "Their spellings, with return_token_strs."),
        count=_count("How many there are."),
        max_model_len=_count("How many the context holds."),
    ),
    ("post", "/detokenize"): _object("The text.", prompt=_text("With its special tokens.")),
}
