import json
from functools import reduce
from operator import add

from common import BASE_URL, QUESTIONS, ROOT, RUNS, weather
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

for protocol, stream in RUNS:
    if protocol == "messages":
        model = ChatAnthropic(model="m", base_url=ROOT, api_key="none")
    else:
        responses = protocol == "responses"
        model = ChatOpenAI(
            model="m", base_url=BASE_URL, api_key="none", use_responses_api=responses
        )
    model, messages, answers = model.bind_tools([weather]), [], []
    for question in QUESTIONS:
        messages.append(HumanMessage(question))
        while True:
            reply = reduce(add, model.stream(messages)) if stream else model.invoke(messages)
            messages += [reply, *map(tool(weather).invoke, reply.tool_calls)]
            if not reply.tool_calls:
                break
        answers.append(reply.text)
    print(json.dumps(answers))
