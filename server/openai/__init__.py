"""OpenAI's protocol: chat completions, legacy completions and the model list."""

from fastapi import APIRouter

from . import chat, completions, models
from .writer import error_body

router = APIRouter(prefix="/v1")
for _module in chat, completions, models:
    router.include_router(_module.router)

__all__ = ["error_body", "router"]
