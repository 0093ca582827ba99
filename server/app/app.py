"""Puts the routes of every protocol, and the operator's, into one application."""

import logging
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ...engine.client import EngineClient
from ...engine.errors import GenerationError
from ...engine.tokenizer.tokenizer import Tokenizer
from ...sampling.errors import InvalidRequestError
from ..config import ServerConfig
from ..http.errors import ApiError, error_body, to_api_error
from ..http.responses import json_response
from ..routes import admin, anthropic, generate, openai, playground
from ..service import Service
from .metrics import create_registry
from .middleware import AdmissionMiddleware
from .openapi import describe_replies
from .refusals import Refusals

logger = logging.getLogger(__name__)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return describe_replies(super().openapi(), anthropic.PREFIX)


def create_app(
    engine: EngineClient, tokenizer: Tokenizer | None, model: str, flags: ServerConfig
) -> AdmissionMiddleware:
    service = Service(engine, tokenizer, model, flags)
    app = _App(title="tokenloom", version=version("tokenloom"), redoc_url=None)
    app.state.service = service
    for protocol in openai, anthropic, generate, playground:
        app.include_router(protocol.router)
    if flags.enable_admin_routes:
        app.include_router(admin.router)
    refusals = app.state.refusals = Refusals()
    registry = create_registry(service.stats, refusals.counts, service.names[0])

    def refuse(path: str, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        refusals.record(path, error)
        shape = anthropic.error_body if path.startswith(anthropic.PREFIX) else error_body
        return json_response(shape(error), error.status, headers or error.headers)

    @app.get("/v1/defaults")
    async def defaults() -> Response:
        """What applies to a request that leaves an option unset, and where it came from."""
        return json_response(service.info.defaults.describe())

    @app.get("/health")
    async def health() -> Response:
        """200 while the engine is warm and its loop is alive, even if it is asleep or paused."""
        if (stats := engine.stats()).stop_reason is not None:
            return json_response({"status": "stopped"}, 503)
        if stats.update_failed:
            return json_response({"status": "needs weights"}, 503)
        if stats.replicas and not any(replica.ready for replica in stats.replicas):
            return json_response({"status": "restarting"}, 503)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus metrics, under vLLM's names."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, GenerationError):
            logger.warning("A request failed: %s", error.summary)
        headers = error.headers if isinstance(error, HTTPException) else None
        return refuse(request.scope["path"], to_api_error(error), headers)

    # Starlette logs only what reaches the handler for `Exception`, so expected kinds are listed.
    expected = ApiError, GenerationError, HTTPException, InvalidRequestError, RequestValidationError
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, on_error)
    return AdmissionMiddleware(
        app, refuse, api_keys=flags.api_key, max_body_bytes=flags.max_body_bytes
    )
