"""The examples of the README and the docs. They run as written, but for the model and port."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.conftest import REAL_MODEL, SMALL
from tests.engine.helpers import run_in_process
from tests.server.hosted import hosting
from tests.server.process import SMALL_FLAGS
from tokenloom.engine.chat.formats import PARSER_NAMES
from tokenloom.engine.models.registry import FAMILIES, identify
from tokenloom.sampling.params import OPTIONS
from tokenloom.server.cli import build_parser
from tokenloom.server.cli.config_file import apply_config, read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ADDRESS = "http://127.0.0.1:8000"


def each(language, holding=""):
    found = {
        f"{page.stem}-{index}": code
        for page in PAGES
        for index, code in enumerate(re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text()))
        if re.search(holding, code)
    }
    assert found
    return pytest.mark.parametrize("code", found.values(), ids=found)


@pytest.fixture(scope="module")
def url(byte_model, tmp_path_factory):
    with hosting(byte_model, tmp_path_factory.mktemp("docs"), REAL_MODEL, *SMALL_FLAGS) as server:
        yield server.url


@pytest.mark.slow
@each("python")
def test_python_runs(code, byte_model, url, capsys):
    tiny = f"{str(byte_model)!r}, **{SMALL})"
    code = code.replace(f'model = "{REAL_MODEL}"', f"model = {str(byte_model)!r}")
    exec(re.sub(r'"HuggingFaceTB/.*\)(?= as llm)', tiny, code).replace(ADDRESS, url), {})
    assert capsys.readouterr().out


@each("sh", "curl ")
def test_curl_gets_an_answer(code, url):
    run = subprocess.run(code.replace(ADDRESS, url), shell=True, capture_output=True, check=True)
    assert json.loads(run.stdout)["choices"]


@each("sh", "(?<!generic )tokenloom ")  # that one names a Kubernetes secret
def test_commands_have_real_flags_and_configs(code):
    commands = re.findall(r"(?m)^(?:\w+=\S+ )?tokenloom ([^#&\n]*)", code.replace("\\\n", ""))
    commands += re.findall(r"='tokenloom (.*)'", code)
    assert commands
    for command in commands:
        assert apply_config(vars(build_parser().parse_args(shlex.split(command))))["command"]


@each("toml", r"\[architecture]")
def test_a_config_is_read(code, tmp_path):
    (tmp_path / "mine.toml").write_text(code)
    assert identify(json.loads(read_config(str(tmp_path / "mine.toml"))["architecture"]))


@each("jsonl")
def test_a_batch_runs(code, byte_model, tmp_path):
    (tmp_path / "in").write_text(code)
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    run_in_process("batch", byte_model, *files, *SMALL_FLAGS, "--served-model-name", REAL_MODEL)
    errors = [json.loads(row)["error"] for row in (tmp_path / "out").read_text().splitlines()]
    assert errors == [None] * len(code.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_placeholder_is_left(page):
    assert re.findall(r"(?m)^[A-Z]{4,}$", page.read_text()) == []


def test_every_flag_of_serve_is_in_its_table():
    flags = vars(build_parser().parse_args(["serve"])).keys() - {"model", "command"}
    table = (ROOT / "docs/serving.md").read_text()
    assert [flag for flag in flags if f"-{flag.replace('_', '-')}`" not in table] == []


LISTED = {
    "sampling": OPTIONS,
    "defaults": [name for name, declared in OPTIONS.items() if declared.configurable],
    "tools": PARSER_NAMES,
    "models": FAMILIES,
}


@pytest.mark.parametrize("page", LISTED)
def test_every_option_format_and_family_is_on_its_page(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in LISTED[page] if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    pattern = r"[`/ ]((?:engine|sampling|server|tests|benchmarks)/[\w/.]*)`"
    assert [
        name for name in re.findall(pattern, page.read_text()) if not (ROOT / name).exists()
    ] == []
