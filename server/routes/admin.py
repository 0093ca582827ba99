"""The routes of --enable-admin-routes, with which a trainer or an operator controls the engine.

Their paths, parameters and bodies are those of vLLM and SGLang.
"""

import asyncio
from typing import Annotated, Any, Literal

import fastapi
from fastapi import APIRouter, Query, Response
from pydantic import Field

from ...engine.messages import (
    AbortRequests,
    Call,
    LoadLora,
    Pause,
    PauseMode,
    ResetPrefixCache,
    Resume,
    Sleep,
    UnloadLora,
    UpdateWeights,
    WakeUp,
)
from ...sampling.errors import InvalidRequestError, invalid, rename_fields
from ..http.bodies import JsonRoute
from ..http.errors import ApiError
from ..http.responses import json_response, while_connected
from ..protocol.base import WireModel, report_ignored
from ..service import CurrentService, Service


async def _refuse_other_sites(client: fastapi.Request, service: CurrentService) -> None:
    """With no key, any page in a local browser could send these routes a plain POST."""
    origin, flags = client.headers.get("origin"), service.flags
    own = f"{client.url.scheme}://{client.url.netloc}"
    if origin and not flags.api_key and not {origin, "*"} & {own, *flags.allowed_origins}:
        raise ApiError(403, "pages of other sites may not do this; see --allowed-origins")


router = APIRouter(route_class=JsonRoute, dependencies=[fastapi.Depends(_refuse_other_sites)])

_MODE = "Earlier requests finish first (wait), end (abort), or are recomputed later (keep)."
Mode = Annotated[PauseMode | None, Query(description=_MODE)]
_TAGS = "With weights alone, it sleeps on: an update allocates those."
Tags = list[Literal["weights", "kv_cache"]] | None
_WIRE_NAMES = {
    "source": "model_path",
    "version": "weight_version",
    "name": "lora_name",
    "path": "lora_path",
}


class ModeBody(WireModel):
    mode: PauseMode | None = Field(None, description=_MODE)


class SleepBody(ModeBody):
    level: int | None = Field(None, description="1 frees the cache, and 2 the weights too.")


class WakeUpBody(WireModel):
    tags: Tags = Field(None, description=_TAGS)


class UpdateBody(ModeBody):
    model_path: str = Field(description="A checkpoint that every host of the server can read.")
    weight_version: int | str | None = Field(None, description="A name for these weights.")
    abort_all_requests: bool | None = Field(None, description="As mode: abort.")
    keep_pause: Literal[False] | None = Field(
        None, description="To stay paused, POST /pause first."
    )


class AbortBody(WireModel):
    rid: str | None = Field(None, description="An x-request-id, or the rid sent to /generate.")
    abort_all: bool | None = Field(None, description="End every request.")


class UnloadLoraBody(WireModel):
    lora_name: str = Field(description="What requests give as their model.")


class LoadLoraBody(UnloadLoraBody):
    lora_path: str = Field(description="A folder or a hub id, as peft saves it.")
    load_inplace: bool | None = Field(None, description="Replace an adapter of that name.")


async def _ask(service: Service, client: fastapi.Request, message: type[Call], *fields: Any) -> Any:
    """A client that hangs up abandons its operation, unless that has begun."""
    try:
        answer = service.engine.call(message(*fields))
        return await while_connected(asyncio.wrap_future(answer), client.receive)
    except InvalidRequestError as error:
        raise rename_fields(error, _WIRE_NAMES) from None


def _done(body: WireModel | None = None, **fields: Any) -> Response:
    return json_response({"success": True, **fields}, headers=body and report_ignored(body))


def _mode(query: PauseMode | None, body: ModeBody | None) -> PauseMode:
    return (body and body.mode) or query or "wait"


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(
    body: UpdateBody, client: fastapi.Request, service: CurrentService, mode: Mode = None
) -> Response:
    """Replaces the weights. A checkpoint that does not fit is a 400, and changes nothing."""
    chosen = "abort" if body.abort_all_requests else _mode(mode, body)
    version = await _ask(
        service, client, UpdateWeights, body.model_path, chosen, body.weight_version
    )
    return _done(body, message="The weights are updated.", weight_version=version)


@router.post("/pause")
async def pause(
    client: fastapi.Request,
    service: CurrentService,
    body: ModeBody | None = None,
    mode: Mode = None,
    wait_for_inflight_requests: Annotated[bool, Query(description="False is mode abort.")] = True,
    clear_cache: Annotated[bool, Query(description="Also reset the prefix cache.")] = False,
) -> Response:
    """Runs no step until /resume. Later requests queue."""
    mode = mode or ("wait" if wait_for_inflight_requests else "abort")
    await _ask(service, client, Pause, _mode(mode, body))
    if clear_cache:
        await _ask(service, client, ResetPrefixCache)
    return _done(body, status="paused")


@router.post("/resume")
async def resume(client: fastapi.Request, service: CurrentService) -> Response:
    """Ends a pause."""
    await _ask(service, client, Resume)
    return _done(status="resumed")


@router.post("/sleep")
async def sleep(
    client: fastapi.Request,
    service: CurrentService,
    body: SleepBody | None = None,
    level: Annotated[int, Query(description=SleepBody.model_fields["level"].description)] = 1,
    mode: Mode = None,
) -> Response:
    """Gives back memory. Requests are refused until /wake_up."""
    level = level if body is None or body.level is None else body.level
    await _ask(service, client, Sleep, level, _mode(mode, body))
    return _done(body)


@router.post("/wake_up")
async def wake_up(
    client: fastapi.Request,
    service: CurrentService,
    body: WakeUpBody | None = None,
    tags: Annotated[Tags, Query(description=_TAGS)] = None,
) -> Response:
    """Allocates the cache again."""
    tags = (body and body.tags) or tags
    if not tags or "kv_cache" in tags:
        await _ask(service, client, WakeUp)
    return _done(body)


@router.get("/is_sleeping")
async def is_sleeping(service: CurrentService) -> Response:
    """Whether the engine is between /sleep and /wake_up."""
    return json_response({"is_sleeping": service.engine.stats().sleeping})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(client: fastapi.Request, service: CurrentService) -> Response:
    """Forgets every cached prefix. Running requests go on."""
    await _ask(service, client, ResetPrefixCache)
    return _done()


@router.post("/abort_request")
async def abort_request(
    body: AbortBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """Ends requests with the finish reason abort. Their clients get the tokens so far."""
    if not (body.abort_all or body.rid):
        raise invalid("rid", " is required, unless abort_all is true")
    ids = None if body.abort_all else service.requests_named(body.rid or "")
    return _done(body, aborted=await _ask(service, client, AbortRequests, ids))


@router.post("/v1/load_lora_adapter")
async def load_lora_adapter(
    body: LoadLoraBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """Loads an adapter, which requests then choose by their model."""
    if body.lora_name in service.names:
        raise invalid("lora_name", " is the name of the base model")
    await _ask(service, client, LoadLora, body.lora_name, body.lora_path, bool(body.load_inplace))
    return _done(body)


@router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(
    body: UnloadLoraBody, client: fastapi.Request, service: CurrentService
) -> Response:
    """Requests that already use the adapter finish with it."""
    try:
        await _ask(service, client, UnloadLora, body.lora_name)
    except InvalidRequestError as error:
        raise ApiError(404, error.message, error.field, "model_not_found") from None
    return _done(body)
