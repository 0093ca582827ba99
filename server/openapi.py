"""Corrects the OpenAPI schema that FastAPI infers, which promises 422s and knows of no streams."""

from typing import Any


def _object(description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "description": description,
        "properties": properties,
        "required": [*properties],
    }


def _text(description: str, *, nullable: bool = False) -> dict[str, Any]:
    return {"type": ["string", "null"] if nullable else "string", "description": description}


_CAUSE = {"type": _text("The kind of error."), "message": _text("What was wrong, and what to do.")}
_DETAILS = {
    "param": _text("The field at fault.", nullable=True),
    "code": _text("A name for the error, if it has one.", nullable=True),
}
_ERRORS = {
    "Error": _object("OpenAI's error shape.", error=_object("The error.", **_CAUSE, **_DETAILS)),
    "AnthropicError": _object(
        "Anthropic's error shape.",
        type=_text("Always error."),
        error=_object("The error.", **_CAUSE),
    ),
}
_STATUSES = {"400": "Bad input", "404": "No such model or response", "5XX": "The request failed"}


def describe_replies(document: dict[str, Any], anthropic_prefix: str) -> dict[str, Any]:
    schemas = document["components"]["schemas"]
    for name in "HTTPValidationError", "ValidationError":
        schemas.pop(name, None)
    schemas |= _ERRORS
    for path, operations in document["paths"].items():
        error = "AnthropicError" if path.startswith(anthropic_prefix) else "Error"
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{error}"}}}
        for operation in operations.values():
            replies = operation["responses"]
            if replies.pop("422", None):
                replies |= {s: {"description": d, "content": content} for s, d in _STATUSES.items()}
            if body := operation.get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
                if "stream" in schemas[name]["properties"]:
                    replies["200"]["content"]["text/event-stream"] = {"schema": {"type": "string"}}
    metrics, health = (document["paths"][p]["get"]["responses"] for p in ("/metrics", "/health"))
    metrics["200"]["content"] = {"text/plain": {"schema": {"type": "string"}}}
    health["503"] = health["200"] | {"description": "The engine has stopped"}
    return document
