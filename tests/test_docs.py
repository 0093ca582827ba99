"""The docs' Python examples run as written, apart from which model they load."""

import re
from pathlib import Path

import pytest

from tests.conftest import SMALL

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in sorted(DOCS.glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, byte_model, capsys):
    tiny = f"{str(byte_model)!r}, **{SMALL})"
    exec(re.sub(r'"HuggingFaceTB/.*\)(?= as llm)', tiny, EXAMPLES[name]), {})
    assert capsys.readouterr().out
