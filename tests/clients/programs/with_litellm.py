import json

import litellm
from common import BASE_URL, QUESTIONS, ROOT, RUNS, weather

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
TARGETS = {
    "chat": {"model": "openai/m", "api_base": BASE_URL},
    "responses": {"model": "openai/responses/m", "api_base": BASE_URL},
    "messages": {"model": "anthropic/m", "api_base": ROOT},
}
# Otherwise it only pretends to stream a model that it does not know.
litellm.register_model({"m": {"litellm_provider": "openai", "supports_native_streaming": True}})

for protocol, stream in RUNS:
    messages, answers = [], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while True:
            reply = litellm.completion(
                **TARGETS[protocol], api_key="none", messages=messages, tools=TOOLS, stream=stream
            )
            reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
            messages += [choice.message for choice in reply.choices]
            if not (calls := reply.choices[-1].message.tool_calls):
                break
            for call in calls:
                result = weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        answers.append(messages[-1].content)
    print(json.dumps(answers))
