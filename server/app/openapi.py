"""Corrects the OpenAPI schema that FastAPI infers, which promises 422s and knows of no streams."""

from typing import Any

from .reply_schemas import ANTHROPIC_ERROR, BY_ROUTE, ERROR

_STATUSES = {
    "400": "Bad input",
    "401": "The API key is missing or wrong",
    "404": "No such model or response",
    "413": "The body is too large",
    "429": "The queue is full",
    "5XX": "The request failed",
}


def describe_replies(document: dict[str, Any], anthropic_prefix: str) -> dict[str, Any]:
    schemas = document["components"]["schemas"]
    for name in "HTTPValidationError", "ValidationError":
        schemas.pop(name, None)
    schemas |= {"Error": ERROR, "AnthropicError": ANTHROPIC_ERROR}
    for path, operations in document["paths"].items():
        error = "AnthropicError" if path.startswith(anthropic_prefix) else "Error"
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{error}"}}}
        for method, operation in operations.items():
            replies = operation["responses"]
            if schema := BY_ROUTE.get((method, path)):
                replies["200"]["content"]["application/json"] = {"schema": schema}
            if replies.pop("422", None):
                replies |= {s: {"description": d, "content": content} for s, d in _STATUSES.items()}
            if body := operation.get("requestBody"):
                name = body["content"]["application/json"]["schema"].get("$ref", "").split("/")[-1]
                if name and "stream" in schemas[name]["properties"]:
                    replies["200"]["content"]["text/event-stream"] = {"schema": {"type": "string"}}
    metrics, health = (document["paths"][p]["get"]["responses"] for p in ("/metrics", "/health"))
    metrics["200"]["content"] = {"text/plain": {"schema": {"type": "string"}}}
    health["503"] = health["200"] | {
        "description": "The engine has stopped or needs weights, or the server is draining"
    }
    return document
