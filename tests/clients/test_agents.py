"""Codex and Claude Code, set up by the recipes of docs/clients.md."""

import itertools
import json
import re
import secrets

import pytest

from tests.clients.harness import ALIASES, call, last_result, recipe

CLAUDE = "node node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs"
CODEX = "node", "node_modules/@openai/codex/bin/codex.js", "exec", "--skip-git-repo-check"


@pytest.fixture
def word(sandbox):
    """A word that only a tool which reads note.txt can bring into a prompt."""
    word = f"word-{secrets.token_hex(4)}"
    (sandbox.work / "note.txt").write_text(f"{word}\n")
    return word


def reading_the_note(with_call):
    def answer(prompt):
        if (result := last_result(prompt)) is None:
            return f"<think>\nA tool can read it.\n</think>\n\nLet me look.\n{with_call}"
        return f"The note says {re.findall(r'word-[0-9a-f]+', result) or result!a}."

    return answer


def codex(sandbox, *arguments, succeeds=True):
    (sandbox.home / ".codex").mkdir(exist_ok=True)
    (sandbox.home / ".codex/config.toml").write_text(recipe("Codex"))
    return sandbox.run(*CODEX, *arguments, succeeds=succeeds)


def claude(sandbox, *arguments):
    return sandbox.run("sh", "-c", f'{recipe("Claude Code")}{CLAUDE} "$@"', "sh", *arguments)


def test_codex_finishes_a_tool_round_trip(engine, exchanges, sandbox, word):
    engine.script(reading_the_note(call("exec_command", cmd="cat note.txt")))
    assert word in codex(sandbox, "What does note.txt say?")
    assert [(e.path, e.status) for e in exchanges] == [("/v1/responses", 200)] * 2


def test_codex_runs_a_tool_of_a_namespace(engine, exchanges, sandbox):
    engine.script(lambda prompt: last_result(prompt) or call("goals__get_goal"))
    assert json.loads(codex(sandbox, "What is the goal?"))["goal"] is None


def test_codex_runs_a_custom_tool_for_patches(engine, exchanges, sandbox):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+a "quoted" line\n*** End Patch\n'
    engine.script(
        lambda prompt: "Done." if last_result(prompt) else call("apply_patch", input=patch)
    )
    codex(sandbox, "--model", ALIASES[0], "--sandbox=workspace-write", "Write new.txt.")
    assert (sandbox.work / "new.txt").read_text() == 'a "quoted" line\n'


def test_codex_runs_a_custom_tool_that_its_input_lists(engine, exchanges, sandbox, word):
    code = 'text(await tools.exec_command({cmd: "cat note.txt"}))'
    engine.script(reading_the_note(call("exec", input=code)))
    assert word in codex(sandbox, "--model", ALIASES[1], "What does note.txt say?")


def test_codex_finds_a_deferred_tool_and_runs_it(engine, exchanges, sandbox):
    steps = iter([call("tool_search", query="get goal"), call("goals__get_goal")])
    engine.script(lambda prompt: next(steps, None) or last_result(prompt))
    assert json.loads(codex(sandbox, "--model", ALIASES[0], "What is the goal?"))["goal"] is None


def test_claude_code_finishes_a_tool_round_trip(engine, exchanges, sandbox, word):
    engine.script(reading_the_note(call("Read", file_path=str(sandbox.work / "note.txt"))))
    assert word in claude(sandbox, "--print", "What does note.txt say?")
    assert {e.status for e in exchanges} == {200}


def test_claude_codes_subagents_use_our_model(engine, exchanges, sandbox):
    kinds = "haiku", "sonnet", "opus"
    calls = [call("Agent", description="Greet", prompt=f"I am {k}.", model=k) for k in kinds]
    replies = iter(["\n".join(calls)])
    engine.script(lambda prompt: next(replies, "Hello."))
    claude(sandbox, "--print", "Ask three agents.")
    assert {(e.body["model"], e.status) for e in exchanges} == {("m", 200)}
    openings = [str(e.body["messages"][0]) for e in exchanges]
    assert all(any(f"I am {kind}." in opening for opening in openings) for kind in kinds)


def filling_the_context(sandbox, read, asks_for_summary):
    """A model that reads one long file after another, until it sees its own summary."""
    numbers = itertools.count()

    def answer(prompt):
        if asks_for_summary(prompt):
            return "<summary>I have read enough files.</summary>"
        if "I have read enough files." in prompt:
            return "All done."
        file = sandbox.work / f"part{next(numbers)}.txt"
        file.write_text("".join(f"{secrets.token_hex(20)}\n" for _ in range(150)))
        return read(str(file))

    return answer


def ends_on_a_request_to_summarise(prompt):
    since_reply = prompt.split("<|im_start|>assistant")[1:-1]
    return bool(since_reply) and "summary" in since_reply[-1]


def test_claude_code_compacts_when_the_context_is_full(engine, exchanges, sandbox):
    def read(file):
        return call("Read", file_path=file)

    engine.script(filling_the_context(sandbox, read, ends_on_a_request_to_summarise))
    options = "--print", "--verbose", "--output-format=stream-json", "--max-turns=30"
    events = [*map(json.loads, claude(sandbox, *options, "Read every part.").splitlines())]
    assert "compact_boundary" in [event.get("subtype") for event in events]
    assert events[-1]["result"] == "All done."
    assert {e.status for e in exchanges} == {200, 400}


def test_codex_compacts_before_the_context_is_full(engine, exchanges, sandbox):
    def read(file):
        return call("exec_command", cmd=f"cat {file}")

    engine.script(filling_the_context(sandbox, read, ends_on_a_request_to_summarise))
    assert codex(sandbox, "Read every part.").strip() == "All done."


def test_codex_recognises_a_full_context(engine, exchanges, sandbox):
    printed = codex(sandbox, "--json", secrets.token_hex(30_000), succeeds=False)
    failure = json.loads(printed.splitlines()[-1])
    assert "Codex ran out of room" in failure["error"]["message"]
