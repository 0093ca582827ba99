"""OpenAI's protocol: chat and legacy completions, Responses, the model list and tokenising."""

from fastapi import APIRouter

from . import chat, completions, models, responses, tokens

router = APIRouter()
for _module in chat, completions, responses, models:
    router.include_router(_module.router, prefix="/v1")
router.include_router(tokens.router)
