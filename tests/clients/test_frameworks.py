"""Each framework has two turns, with a call in each, on every protocol that it speaks."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.clients.harness import PORT, call, last_result
from tests.conftest import REAL_MODEL
from tests.server.hosted import hosting

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
PROGRAMS = {
    "with_ai_sdk.mjs": PATHS,
    "with_langchain.py": PATHS,
    "with_litellm.py": PATHS,
    "with_openai_agents.py": ("chat", "responses"),
    "with_pydantic_ai.py": PATHS,
}


def run(sandbox, program, *arguments):
    shutil.copytree(Path(__file__).parent / "programs", sandbox.work, dirs_exist_ok=True)
    printed = sandbox.run("node" if program.endswith(".mjs") else "python", program, *arguments)
    return [json.loads(line) for line in printed.splitlines() if line.startswith("[")]


def forecaster(prompt):
    if result := last_result(prompt):
        return f"<think>\nNow I know.\n</think>\n\nI hear: {result}."
    city = re.findall(r"weather in (\w+)\?", prompt)[-1]
    return (
        f"<think>\nThere is a tool.\n</think>\n\nAsking for {city}.\n{call('weather', city=city)}"
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_two_turns_with_a_tool(engine, exchanges, sandbox, program):
    runs = [(protocol, how) for protocol in PROGRAMS[program] for how in ("whole", "stream")]
    engine.script(forecaster, 3)
    answers = run(sandbox, program, *map(":".join, runs))
    assert answers == [["I hear: Sunny in Paris.", "I hear: Sunny in Rome."]] * len(runs)
    assert [(e.path, bool(e.body.get("stream")), e.status) for e in exchanges] == [
        (PATHS[protocol], how == "stream", 200) for protocol, how in runs for _ in range(4)
    ]
    said = ["Paris?", "Asking for Paris", '"Paris"}', "Sunny in Paris", "I hear: Sunny in Paris"]
    said += ["Rome?", "Asking for Rome", '"Rome"}', "Sunny in Rome"]
    for prompt in engine.prompts[3::4]:
        assert re.search(".*".join(map(re.escape, said)), prompt, re.DOTALL), prompt


@pytest.mark.real_model
def test_langchain_binds_tools_on_a_model_whose_template_has_none(sandbox, tmp_path):
    with hosting(REAL_MODEL, tmp_path, "--max-model-len=1024", "--max-num-seqs=1", port=PORT):
        ((free, forced, last),) = run(sandbox, "with_langchain_on_a_real_model.py")
    assert [(c["name"], [*c["args"]]) for c in forced["calls"]] == [("weather", ["city"])]
    assert free["text"] or free["calls"]
    assert last["text"] or last["calls"]
