import json
import logging
import signal
import subprocess
from contextlib import closing

import pytest

from tests.engine.helpers import run_in_process, wait_until
from tests.server.process import COMMAND, SMALL_FLAGS
from tokenloom.engine import StartupError
from tokenloom.server.batch import entries
from tokenloom.server.batch.ledger import Ledger
from tokenloom.server.batch.tasks import read_tasks

FLAGS = *SMALL_FLAGS, "--served-model-name=m"


def request(name, url="/v1/completions", **body):
    body = {"model": "m", "max_tokens": 8, "seed": 1} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_good_lines_get_the_servers_answers_and_bad_ones_their_line_numbers(
    server, piece_model, tmp_path
):
    turns = [{"role": "user", "content": "one two"}]
    lines = [
        request("text", prompt="the quick", logprobs=1, colour="red"),
        "{not json",
        request("chat", "/v1/chat/completions", messages=turns, guided_regex="[a-c]{3}"),
        "",
        request("text", prompt="again"),
        request("range", prompt="a", top_p=3),
        request("route", "/v1/embeddings"),
        request("streamed", prompt="a", stream=True),
        "[1]",
        "[" * 100_000,
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\n".join(lines).encode() + b'\n{"custom_id": "\xff"}')
    run_in_process("batch", piece_model, "-i", source, "-o", target, *FLAGS)

    answers = {row["custom_id"]: row for row in rows_of(target) if not row["error"]}
    assert answers.keys() == {"text", "chat"}
    for asked in map(json.loads, (lines[0], lines[2])):
        (expected,) = server.http.post(asked["url"], json=asked["body"]).json()["choices"]
        (choice,) = answers[asked["custom_id"]]["response"]["body"]["choices"]
        assert choice | {"logprobs": None} == expected | {"logprobs": None}
    assert answers["text"]["ignored_fields"] == ["colour"]
    errors = {row["error"]["line"]: str(row["error"]) for row in rows_of(target) if row["error"]}
    named = {2: "JSON", 5: "duplicate", 6: "top_p", 7: "url", 8: "stream", 9: "object"}
    named |= {10: "nested", 11: "UTF-8"}
    assert errors.keys() == named.keys()
    assert all(named[line] in errors[line] for line in named)

    written = target.read_bytes()
    for other in ["another/model"], [piece_model, "--quantization=int8"]:
        with pytest.raises(SystemExit, match=f"has answers from .*{piece_model.name}, not"):
            run_in_process("batch", *other, "-i", source, "-o", target, *FLAGS)
    source.write_text(request("text", prompt="something else"))
    with pytest.raises(SystemExit, match=r"not in .*in\.jsonl"):
        run_in_process("batch", piece_model, "-i", source, "-o", target, *FLAGS)
    assert target.read_bytes() == written


def test_a_rerun_with_better_flags_replaces_the_error_rows(piece_model, tmp_path, caplog):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [request("good", prompt="a"), request("misnamed", prompt="a", model="other"), "bad"]
    source.write_text("\n".join(lines))
    arguments = "batch", piece_model, "-i", source, "-o", target, *SMALL_FLAGS
    caplog.set_level(logging.INFO, "tokenloom")
    run_in_process(*arguments, "--served-model-name", "m")
    assert "The first error is on line 2: the model 'other' is not served" in caplog.messages[-1]
    (good,) = [row for row in rows_of(target) if not row["error"]]

    run_in_process(*arguments, "--served-model-name", "m", "other")
    assert f"Keeping the 1 answers in {target}" in caplog.messages
    rows = {row["custom_id"]: row for row in rows_of(target)}
    assert (len(rows_of(target)), rows["good"], rows["misnamed"]["error"]) == (3, good, None)

    source.write_text("\n".join(["inserted", *lines]))
    run_in_process(*arguments, "--chat-template=/no/model/is/loaded.jinja")
    errors = {row["error"]["line"]: row["id"] for row in rows_of(target) if row["error"]}
    assert (len(rows_of(target)), errors.keys(), errors[4]) == (4, {1, 4}, rows[None]["id"])
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_an_output_has_one_writer_even_after_its_errors_are_dropped(tmp_path):
    (source := tmp_path / "in.jsonl").write_text("bad")
    arguments = "batch", "model", "-i", source, "-o", (target := tmp_path / "out.jsonl")
    run_in_process(*arguments)
    with closing(Ledger(target, "model")) as ledger:
        for step in lambda: None, ledger.keep_only_answers:
            step()
            with pytest.raises(SystemExit, match="another batch is writing"):
                run_in_process(*arguments)
    run_in_process(*arguments)
    assert len(rows_of(target)) == 1


def test_a_bad_line_still_claims_its_custom_id(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(f"{request('a', '/nowhere')}\n{request('a')}")
    bad, duplicate = read_tasks(source, 1000)
    assert (bad.refusal.field, duplicate.refusal.code) == ("url", "duplicate_custom_id")


@pytest.mark.slow
def test_a_rerun_after_ctrl_c_loses_and_doubles_no_row(piece_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    names = [f"r{index}" for index in range(120)]
    lines = [request(name, prompt=name, max_tokens=40, ignore_eos=True) for name in names]
    source.write_text("\n".join(["bad", *lines]))
    arguments = "batch", piece_model, "-i", source, "-o", target, *FLAGS
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
        wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 5, 300)
        process.send_signal(signal.SIGINT)
        log = process.stderr.read()
    assert process.returncode == 130
    assert b"/121" in log  # the progress bar
    assert b"run the same command to resume" in log
    target.write_bytes(cut := target.read_bytes()[:-20])
    assert cut.count(b"\n") < 100
    run_in_process(*arguments)
    answers = [line for line in cut.splitlines(keepends=True)[:-1] if not json.loads(line)["error"]]
    assert target.read_bytes().startswith(b"".join(answers))
    assert sorted(row["custom_id"] or "" for row in rows_of(target)) == sorted(["", *names])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(("newline", "ending"), [("\r\n", "\r\n"), ("\n \n\n", ""), ("\r", "")])
def test_a_file_means_the_same_however_it_was_saved(encoding, newline, ending, tmp_path):
    def tasks(content):
        (tmp_path / "in.jsonl").write_bytes(content)
        return [(t.id, t.body, t.refusal) for t in read_tasks(tmp_path / "in.jsonl", 1000)]

    lines = [request(name, prompt="TEXT").replace("TEXT", "é \u2028 😀") for name in "ab"]
    clean = tasks("".join(line + "\n" for line in lines).encode())
    assert [json.loads(body)["prompt"] for _, body, _ in clean] == ["é \u2028 😀"] * 2
    assert tasks((newline.join(lines) + ending).encode(encoding)) == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("chunk", [7, 2**16])
def test_an_array_means_what_its_lines_do(encoding, indent, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_CHUNK", chunk)
    rows = [json.loads(request(name, prompt='é ], {"\\ 😀')) for name in "abc"]
    (lines := tmp_path / "lines").write_text("\n".join(map(json.dumps, rows)))
    rows[0]["method"], rows[1]["method"] = "post", "Post"
    text = json.dumps([*rows, rows[0] | {"custom_id": "d", "method": "get"}], indent=indent)
    (array := tmp_path / "array").write_text(text, encoding, newline="\r\n")
    *good, bad = read_tasks(array, 1000)
    assert [(t.id, t.refusal) for t in good] == [(t.id, None) for t in read_tasks(lines, 1000)]
    starts = [n for n, line in enumerate(text.splitlines(), 1) if line == "  {"] or [1] * 4
    assert ([task.line for task in (*good, bad)], bad.refusal.field) == (starts, "method")


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ("", "line 2: it is not closed"),
        (',\n{"custom_id": "b"\n"url": 1}]', "line 4: Expecting ','"),
        (f',\n{{"custom_id": "{"b" * 10**6}"}}]', "from line 3 is over 1,000 characters"),
    ],
    ids=["cut", "comma", "long"],
)
def test_a_broken_array_is_refused_with_its_line(ending, named, tmp_path):
    (source := tmp_path / "in.json").write_text(f"[\n{request('a')}{ending}")
    with pytest.raises(StartupError, match=named):
        list(read_tasks(source, 1000))


def test_an_array_resumes_and_a_seed_gives_each_row_its_own_reply(piece_model, tmp_path):
    def run(names, target):
        rows = [request(name, prompt="a", seed=None, ignore_eos=True) for name in names]
        (source := tmp_path / "in.json").write_text(f"[{','.join(rows)}]".replace("POST", "post"))
        run_in_process(
            "batch", "--model", piece_model, "-i", source, "-o", target, *FLAGS, "--seed=3"
        )
        return {
            r["custom_id"]: r["response"]["body"]["choices"][0]["text"] for r in rows_of(target)
        }

    whole = run("abc", first := tmp_path / "first")
    assert len(set(whole.values())) == 3
    kept = first.read_text().splitlines(keepends=True)[0]
    (second := tmp_path / "second").write_text(kept)
    assert run("cba", second) == whole
    assert (second.read_text().startswith(kept), len(rows_of(second))) == (True, 3)


def test_an_overlong_line_spoils_only_itself(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(f"{'x' * 5000}\n{request('a', prompt='a')}")
    long, good = read_tasks(source, 1000)
    assert (long.refusal.status, good.line, good.refusal) == (413, 2, None)


@pytest.mark.parametrize("content", ["my notes", "my notes\n", '{"a": 1}\n'])
def test_another_file_at_the_output_is_left_alone(content, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(request("a", prompt="a"))
    (target := tmp_path / "notes").write_text(content)
    with pytest.raises(SystemExit, match="holds something else"):
        run_in_process("batch", "model", "-i", source, "-o", target)
    with pytest.raises(SystemExit, match="not the input"):
        run_in_process("batch", "model", "-i", source, "-o", source)
    assert target.read_text() == content
