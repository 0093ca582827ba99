"""The shape of the source tree. The import order is in pyproject.toml."""

import ast
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [
    file.relative_to(ROOT)
    for top in ("engine", "sampling", "server")
    for file in (ROOT / top).rglob("*")
    if file.suffix in (".py", ".h", ".cc", ".js")
]


def test_no_folder_but_the_model_families_has_more_than_fifteen_source_files():
    counts = Counter(str(file.parent) for file in SOURCES)
    assert {folder for folder, count in counts.items() if count > 15} <= {"engine/models/families"}


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["tokenloom", *file.parent.parts]) for file in SOURCES if file.suffix == ".py"
    }
    assert found == set(listed) - {"tokenloom.tpu_configs"}


def test_the_benchmarks_import_only_names_that_exist():
    """No test runs them, and some need a peer that is not installed."""
    imports = [
        (node.module, alias.name)
        for file in (ROOT / "benchmarks").glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("tokenloom")
        for alias in node.names
    ]
    assert imports
    # With `fromlist`, a name that is a submodule is imported, as in a `from` statement.
    assert [
        (module, name)
        for module, name in imports
        if not hasattr(__import__(module, fromlist=[name]), name)
    ] == []
