"""Describes the public surface as lists of facts, which a later release may only add to.

To pin a release, run `python -m tests.released.surface URL > tests/released/NAME.json` against a
server of that release.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import subprocess
import sys
from collections import defaultdict

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMANDS = ["serve", "chat", "batch", "convert", "plan", "doctor"]
COMMANDS += ["bench serve", "bench engine", "bench sampler"]


def _parameters(name, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = f"{index}:" * (each.kind is each.POSITIONAL_OR_KEYWORD)
        stars = {each.VAR_KEYWORD: "**", each.VAR_POSITIONAL: "*"}.get(each.kind, "")
        yield f"{name}({place}{stars}{each.name})"
        if each.default is not each.empty:
            yield f"{name}({each.name}={each.default!r})"


def _members(name, value):
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    yield from (f"{name} is a {base.__name__}" for base in value.__mro__ if _is_builtin(base))
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}={member.value}" for member in value)
    elif name.endswith(".SamplerState"):  # it is opaque
        pass
    elif issubclass(value, tuple):
        yield from (f"{name}[{index}] is {field}" for index, field in enumerate(value._fields))
    elif dataclasses.is_dataclass(value):
        yield from _parameters(name, value)
    else:
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if re.fullmatch(r"[a-z]\w*|__(init|a?enter|a?exit)__", method):
                is_async = inspect.iscoroutinefunction(function)
                yield f"{name}.{method}" + " is async" * is_async
                yield from _parameters(f"{name}.{method}", function)


def _is_builtin(kind):
    return kind.__module__ == "builtins" and kind is not object


def python_facts():
    for package in "tokenloom.engine", "tokenloom.sampling":
        module = importlib.import_module(package)
        for name in module.__all__:
            yield f"{package}.{name}"
            yield from _members(f"{package}.{name}", getattr(module, name))


def flag_facts():
    """Each flag, the form of its value and each of its choices, as --help shows them."""
    for command in COMMANDS:
        arguments = [sys.executable, "-m", "tokenloom.server", *command.split(), "--help"]
        usage = subprocess.check_output(arguments, text=True).partition("\n\n")[0]
        for flag, value in re.findall(r"(?<![\w-])(--?[a-z][\w-]*)(?:\s+([{A-Za-z]\S*))?", usage):
            yield f"{command} {flag}" + " VALUE" * bool(value)
            if value.startswith("{"):
                yield from (f"{command} {flag} {choice}" for choice in re.findall(r"\w+", value))
        for flag in re.findall(r"(--[\w-]+)\s+\w+\s+\[\w+ \.\.\.]", usage):
            yield f"{command} {flag} VALUE..."


def _schema_facts(path, schema, schemas, within=()):
    if "$ref" in schema:
        if within.count(schema["$ref"]) == 2:  # a schema may hold itself
            return
        within, schema = (*within, schema["$ref"]), schemas[schema["$ref"].rpartition("/")[2]]
    for form in schema.get("anyOf", ()):
        yield from _schema_facts(path, form, schemas, within)
    kinds = schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        values = schema.get("enum") or ([schema["const"]] if "const" in schema else ["any"])
        yield from (f"{path}: {kind} {value}".removesuffix(" any") for value in values)
    for name, inner in schema.get("properties", {}).items():
        optional = "?" * (name not in schema.get("required", ()))
        yield from _schema_facts(f"{path}.{name}{optional}", inner, schemas, within)
    for key, mark in ("items", "[]"), ("additionalProperties", "{}"):
        if isinstance(schema.get(key), dict):
            yield from _schema_facts(path + mark, schema[key], schemas, within)


def route_facts(url):
    document = httpx.get(f"{url}/openapi.json", trust_env=False).json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            sides = {
                "body": operation.get("requestBody", {}),
                "reply": operation["responses"]["200"],
            }
            for side, described in sides.items():
                if content := described.get("content", {}).get("application/json"):
                    schemas = document["components"]["schemas"]
                    yield from _schema_facts(f"{route} {side}", content["schema"], schemas)


def metric_facts(url):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    for family in text_string_to_metric_families(text):
        for sample in family.samples if ":" in family.name else ():
            labels = {k: "" if k in ("model_name", "le") else v for k, v in sample.labels.items()}
            yield f"{family.type} {sample.name} {sorted(labels.items())}"


def _covers(fact, released):
    """Whether a fact about a request's body takes all that a released one took."""
    pattern = re.escape(fact).replace(r"\?", r"\??")  # a required field may become optional
    return re.fullmatch(pattern + r"( \S+)?" * fact.endswith(": string"), released)


def lost(released, today):
    """The released facts that no longer hold. A body may take more than it did."""
    bodies = defaultdict(list)
    for fact in today:
        if " body" in fact:
            bodies[fact.partition(":")[0].replace("?", "")].append(fact)
    return [
        old
        for old in sorted(set(released) - set(today))
        if not any(_covers(fact, old) for fact in bodies[old.partition(":")[0].replace("?", "")])
    ]


def describe(url):
    facts = {"python": python_facts(), "flags": flag_facts()}
    facts |= {"routes": route_facts(url), "metrics": metric_facts(url)}
    return {kind: sorted(set(found)) for kind, found in facts.items()}


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1]), indent=0))
