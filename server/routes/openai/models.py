"""GET /v1/models."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter

from ...service import CurrentService, Service

router = APIRouter()


def _describe(name: str, service: Service) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "tokenloom",
        # The anthropic SDK reads the same route.
        "type": "model",
        "lifecycle": "active",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "max_model_len": service.info.max_model_len,
        "parent": None if name in service.names else service.names[0],  # of an adapter
    }


@router.get("/models")
async def list_models(service: CurrentService) -> dict[str, Any]:
    """The names that this model is served under, and then its adapters."""
    models = [_describe(name, service) for name in (*service.names, *service.adapters)]
    return {"object": "list", "data": models, "has_more": False}


@router.get("/models/{name:path}")
async def get_model(name: str, service: CurrentService) -> dict[str, Any]:
    """One of those names."""
    return _describe(service.model_name(name), service)
