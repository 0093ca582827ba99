"""Every failure as a status, a message and a field. Each protocol gives that its own shape."""

from collections.abc import Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ...engine.errors import EngineStoppedError, EngineUnavailableError, GenerationError
from ...sampling.errors import ContextLengthError, InvalidRequestError

_PYDANTICS_OBJECT = "a valid dictionary or object to extract fields from"


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status, {})


class HungUpError(ApiError):
    def __init__(self) -> None:
        super().__init__(499, "the client hung up")


class ContextFullError(ApiError):
    """Clients shorten their history on this error. Some know it by its code, others by OpenAI's
    sentence, from which they also read the numbers.
    """

    def __init__(self, cause: ContextLengthError) -> None:
        message = (
            f"{cause.message}. This model's maximum context length is {cause.limit} tokens. "
            f"However, you requested {cause.prompt_tokens + cause.wanted} tokens "
            f"({cause.prompt_tokens} in the messages, {cause.wanted} in the completion)."
        )
        super().__init__(400, message, cause.field, "context_length_exceeded")
        self.cause = cause


def error_body(error: ApiError) -> dict[str, Any]:
    """An error in OpenAI's shape, which every route but Anthropic's uses."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    content = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    return {"error": content}


def to_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            return ContextFullError(error)
        case InvalidRequestError():
            return ApiError(400, error.message, error.field)
        case RequestValidationError():
            return _from_validation(error)
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case EngineStoppedError() | EngineUnavailableError():
            return ApiError(503, str(error))
        case GenerationError():
            return ApiError(500, str(error))
        case _:
            return ApiError(500, "internal error; the server's log has the details")


def _from_validation(error: RequestValidationError) -> ApiError:
    problems = error.errors()
    if problems[0]["type"] == "json_invalid":
        where, why = problems[0]["loc"][-1], problems[0].get("ctx", {}).get("error")
        return ApiError(400, f"the body is not valid JSON: {why} at character {where}")
    if problems[0]["loc"][0] == "query":
        field = str(problems[0]["loc"][1])
        return ApiError(400, f"{field}: {problems[0]['msg']}", field)
    # A union reports once for each of its forms. The one that got furthest is the one meant.
    paths = [_path_in(error.body, p["loc"][1:], p["type"] == "missing") for p in problems]
    path = max((path for path in paths if path[:1] == paths[0][:1]), key=len)
    if not path:
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    field = "".join(f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in path)[1:]
    reasons = dict.fromkeys(p["msg"] for p, at in zip(problems, paths, strict=True) if at == path)
    reason = "; or ".join(reasons).replace(_PYDANTICS_OBJECT, "an object")
    return ApiError(400, f"{field}: {reason}", field)


def _path_in(body: Any, location: Sequence[str | int], missing: bool) -> list[str | int]:
    """Turns a Pydantic location into a path in the body, by dropping the union members' names."""
    path = []
    for part in location[:-1] if missing else location:
        if (isinstance(body, dict) and part in body) or (
            isinstance(body, list) and type(part) is int
        ):
            path.append(part)
            body = body[part]  # pyright: ignore[reportArgumentType, reportCallIssue]
    return [*path, *location[-1:]] if missing else path
