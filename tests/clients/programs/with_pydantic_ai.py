import asyncio
import json

from common import BASE_URL, QUESTIONS, ROOT, RUNS, weather
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


async def drain(context, events):
    """With a handler for its events, an agent streams."""
    async for _ in events:
        pass


async def main():
    openai = OpenAIProvider(base_url=BASE_URL, api_key="none")
    models = {
        "chat": OpenAIChatModel("m", provider=openai),
        "responses": OpenAIResponsesModel("m", provider=openai),
        "messages": AnthropicModel("m", provider=AnthropicProvider(base_url=ROOT, api_key="none")),
    }
    for protocol, stream in RUNS:
        agent, messages, answers = Agent(models[protocol], tools=[weather]), [], []
        for question in QUESTIONS:
            result = await agent.run(
                question, message_history=messages, event_stream_handler=drain if stream else None
            )
            messages = result.all_messages()
            answers.append(result.output)
        print(json.dumps(answers))


asyncio.run(main())
