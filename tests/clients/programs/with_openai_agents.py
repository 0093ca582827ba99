import asyncio
import json

import agents
from common import BASE_URL, QUESTIONS, RUNS, weather
from openai import AsyncOpenAI

MODELS = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}


async def main():
    agents.set_tracing_disabled(True)
    for protocol, stream in RUNS:
        model = MODELS[protocol]("m", AsyncOpenAI(base_url=BASE_URL, api_key="none"))
        agent = agents.Agent("forecaster", model=model, tools=[agents.function_tool(weather)])
        items, answers = [], []
        for question in QUESTIONS:
            items.append({"role": "user", "content": question})
            if stream:
                result = agents.Runner.run_streamed(agent, items)
                async for _ in result.stream_events():
                    pass
            else:
                result = await agents.Runner.run(agent, items)
            items = result.to_input_list()
            answers.append(result.final_output)
        print(json.dumps(answers))


asyncio.run(main())
