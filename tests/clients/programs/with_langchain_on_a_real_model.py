"""A model this small seldom chooses to call, so the second request insists."""

import json

from common import BASE_URL, QUESTIONS, weather
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model="m", base_url=BASE_URL, api_key="none", temperature=0, max_tokens=60)
question = HumanMessage(QUESTIONS[0])
free = model.bind_tools([weather]).invoke([question])
forced = model.bind_tools([weather], tool_choice="any").invoke([question])
results = [*map(tool(weather).invoke, forced.tool_calls)]
last = model.bind_tools([weather]).invoke([question, forced, *results])
print(json.dumps([{"text": r.text, "calls": r.tool_calls} for r in (free, forced, last)]))
