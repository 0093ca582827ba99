"""Rewrites a command line that was written for vLLM as one of ours, and says what it changed."""

import argparse
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ...engine.errors import StartupError
from .vllm_config import is_yaml, read_yaml
from .vllm_flags import (
    ALIASES,
    NO_OPS,
    PLATFORMS,
    REFUSED,
    REPEATS,
    VALUE_ADVICE,
    VALUES,
    VARIABLES,
)

logger = logging.getLogger(__name__)

_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)
_OPPOSITES = {"--no-": "--", "--enable-": "--disable-", "--disable-": "--enable-"}
_SECRETS = "--api-key", "--hf-token"
_MANY = 2**31


class _NoOp(NamedTuple):
    why: str
    takes: int


class _Refusal(NamedTuple):
    advice: str
    neutral: list[str]


_NO_OPS = {
    flag.rstrip("=."): _NoOp(why, _MANY if flag.endswith("...") else flag.count("="))
    for why, flags in NO_OPS.items()
    for flag in flags.split()
}
_REFUSALS = {
    name: _Refusal(advice, neutral.split("|") if neutral else [])
    for advice, flags in REFUSED.items()
    for name, _, neutral in (flag.partition("=") for flag in flags.split())
}


class _Given(NamedTuple):
    """One flag of the line, with its values."""

    typed: str
    name: str  # its usual spelling
    keys: list[str]  # the path into its JSON value, as in --hf-overrides.rope_theta
    off: bool  # it is the opposite of the switch `name`
    values: list[str]


@dataclass
class Remarks:
    """What a translation leaves to be done once the log is open."""

    notes: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict, repr=False)

    def apply(self) -> None:
        os.environ.update(self.variables)
        for note in self.notes:
            logger.info("%s", note)


class TranslatingParser(argparse.ArgumentParser):
    """If `translates` is set it takes vLLM's spellings too, and then its result has `remarks`."""

    translates = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if not self.translates or {"-h", "--help"} & set(args):
            return super().parse_known_args(args, namespace)
        line = _Translation({flag: act for act in self._actions for flag in act.option_strings})
        words = line.translate(args)
        if line.refusals:
            self.exit(2, "".join(f"error: {text}\n" for text in dict.fromkeys(line.refusals)))
        namespace, rest = super().parse_known_args(words, namespace)
        if line.remarks.notes:
            namespace.remarks = line.remarks
        return namespace, rest


def parse_size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Only a lower-case suffix allows decimals."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text.strip())):
        return int(text)
    number, suffix = filter(None, found.groups())
    base = 1000 if suffix.islower() else 1024
    return int(Decimal(number) * base ** (1 + "kmgt".index(suffix.lower())))


class _Translation:
    """No note or refusal quotes the value of a flag that might hold a secret."""

    def __init__(self, actions: Mapping[str, argparse.Action]) -> None:
        self._actions = actions
        self._names = {*actions, "--model", *VARIABLES, *REPEATS, *_NO_OPS, *ALIASES}
        self._names |= {name for name in _REFUSALS if "*" not in name}
        self.remarks = Remarks()
        self.refusals: list[str] = []

    def translate(self, words: Sequence[str]) -> list[str]:
        flags = self._with_config_file(list(self._split(words)))
        models = list(dict.fromkeys(v for f in flags if f.name == "--model" for v in f.values))
        if len(models) > 1:
            self.refusals.append(f"{models[1]!r} is neither the MODEL nor the value of a flag")
        last = {flag.name: flag.values for flag in flags}
        ours = [word for flag in self._join_keys(flags) for word in self._apply(flag, last)]
        return [*ours, "--", *models] if models else ours

    def _split(self, words: Sequence[str]) -> Iterator[_Given]:
        """Groups words into flags. A word that no flag takes counts as `--model`."""
        left, ended = [part for word in words for part in self._detach(word)], False
        while left:
            if (word := left.pop(0)) == "--":
                ended = True
            elif ended or not (found := _FLAG.fullmatch(word)):
                yield _Given("--model", "--model", [], False, [word])
            else:
                flag = self._identify(found[1])
                if found[2] is not None:
                    flag.values.append(found[2])
                takes = self._takes(flag) if found[2] is None else 0
                # A key may start with a dash, and must not be quoted as an unknown flag.
                if takes and flag.name in _SECRETS and left and not self._is_known(left[0]):
                    flag.values.append(left.pop(0))
                while len(flag.values) < takes and left and not _starts_a_flag(left[0]):
                    flag.values.append(left.pop(0))
                if flag.name == "--model" and flag.values:
                    self._note(f"--model {flag.values[0]}", "is read as the MODEL")
                yield flag

    def _is_known(self, word: str) -> bool:
        return word.startswith("--") or word.partition("=")[0] in self._names

    def _detach(self, word: str) -> list[str]:
        """A one-letter flag may have its value attached, as in -O3 and -iin.jsonl."""
        takes_value = word[:2] == "-O" or word[:2] in self._actions
        return [word[:2], word[2:]] if takes_value and word[2:3] not in "=" else [word]

    def _identify(self, typed: str) -> _Given:
        name, *keys = typed.split(".")
        name, off = self._usual_spelling(name.replace("_", "-"))
        name, *implied = ALIASES.get(name, name).split(".")
        if (whole := ".".join([name, *keys])) in _NO_OPS:
            name, keys = whole, []
        return _Given(typed, name, implied + keys, off, [])

    def _usual_spelling(self, name: str) -> tuple[str, bool]:
        """Returns the flag that is meant, and whether `name` is its opposite."""
        if name in self._names:
            return name, False
        for prefix, opposite in _OPPOSITES.items():
            if name.startswith(prefix):
                other = opposite + name.removeprefix(prefix)
                other, off = self._usual_spelling(other) if prefix == "--no-" else (other, False)
                if other in self._names and self._takes(_Given(name, other, [], True, [])) == 0:
                    return other, not off
        longer = [known for known in self._names if known.startswith(name)]  # vLLM abbreviates
        return longer[0] if len(longer) == 1 and name.startswith("--") else name, False

    def _takes(self, flag: _Given) -> int:
        """The most values that may follow a flag."""
        if flag.keys or flag.name in ("--model", *VARIABLES, *REPEATS):
            return 1
        if action := self._actions.get(flag.name):
            return _MANY if action.nargs == "+" else int(action.nargs != 0)
        if flag.name in _NO_OPS:
            return _NO_OPS[flag.name].takes
        neutral = _REFUSALS[flag.name].neutral if flag.name in _REFUSALS else []
        return int(neutral != ["off"]) if neutral else _MANY

    def _with_config_file(self, flags: list[_Given]) -> list[_Given]:
        """Replaces a YAML `--config` by its flags. Those on the line itself beat them."""
        files = [f for f in flags if f.name == "--config" and any(map(is_yaml, f.values))]
        given, stored = [flag for flag in flags if flag not in files], []
        for file in files:
            try:
                entries = list(read_yaml(file.values[0]))
            except StartupError as error:
                self.refusals.append(str(error))
                continue
            self._note(f"--config {file.values[0]}", "is read as vLLM's flags")
            for typed, value in entries:
                flag = self._identify(typed)
                if isinstance(value, bool):
                    stored.append(flag._replace(off=flag.off == value))
                else:
                    stored.append(flag._replace(values=value))
        beaten = {flag.name for flag in given if not flag.keys}
        return [flag for flag in stored if flag.name not in beaten] + given

    def _join_keys(self, flags: list[_Given]) -> list[_Given]:
        """Gathers `--flag.key value`, and any `--flag JSON`, into one JSON value for that flag."""
        names = {flag.name: flag.typed.partition(".")[0] for flag in flags if flag.keys}
        joined = [flag for flag in flags if flag.name not in names]
        for name in names:
            whole: dict[str, Any] = {}
            for flag in (flag for flag in flags if flag.name == name):
                value = _json_value(flag.values[0]) if flag.values else None
                for key in reversed(flag.keys):
                    value = {key: value}
                if not flag.values or not isinstance(value, dict):
                    self.refusals.append(f"{flag.typed} needs a JSON value")
                    continue
                _merge(whole, value)
                if flag.keys and name in self._actions:
                    self._note(flag.typed, f"is read as {'.'.join(flag.keys)} in {name}")
            typed = name if name in self._actions else names[name]
            joined.append(_Given(typed, name, [], False, [json.dumps(whole)]))
        return joined

    def _apply(self, flag: _Given, last: Mapping[str, list[str]]) -> list[str]:
        """Returns our words for a flag. `last` has the values of each flag on the line."""
        name, typed, values = flag.name, flag.typed, flag.values
        if name == "--kv-cache-dtype" and values != ["auto"] and values == last.get("--dtype"):
            self._note(typed, "changes nothing here", "it repeats --dtype")
        elif name in self._actions:
            return self._ours(flag, self._actions[name])
        elif name in _NO_OPS:
            self._note(typed, "changes nothing here", _NO_OPS[name].why)
        elif name in VARIABLES:
            for value in values:
                value = PLATFORMS.get(value, value) if name == "--device" else value
                self.remarks.variables[VARIABLES[name]] = value
            self._note(typed, f"is read as {VARIABLES[name]}")
        elif name in REPEATS and values == last.get(REPEATS[name]):
            self._note(typed, "changes nothing here", f"it repeats {REPEATS[name]}")
        elif name in REPEATS:
            advice = "copy those files into the model's folder, and serve that"
            self.refusals.append(f"{typed} must be the same as {REPEATS[name]}; {advice}")
        elif name != "--model":
            self._refuse_unless_neutral(flag)
        return []

    def _refuse_unless_neutral(self, flag: _Given) -> None:
        rows = (row for pattern, row in _REFUSALS.items() if fnmatchcase(flag.name, pattern))
        if (row := _REFUSALS.get(flag.name) or next(rows, None)) is None:
            near = get_close_matches(flag.name, sorted(self._names), n=1, cutoff=0.8)
            hint = f"the nearest is {near[0]}" if near else "see --help"
            self.refusals.append(f"{flag.typed} is not a flag of this command; {hint}")
            return
        shown = " ".join([flag.typed, *flag.values[:1]]) if row.neutral else flag.typed
        if ("off" if flag.off else "".join(flag.values).replace(" ", "").lower()) in row.neutral:
            self._note(shown, "changes nothing here", "it is the default")
        else:
            self.refusals.append(f"{shown} is not supported; {row.advice}")

    def _ours(self, flag: _Given, action: argparse.Action) -> list[str]:
        name, values = flag.name, flag.values
        if flag.off:
            name = name.replace("--no-", "--") if "--no-" in name else f"--no-{name[2:]}"
        if name != flag.typed:
            self._note(flag.typed, f"is read as {name}")
        if not values:
            return [name]  # argparse says so if it needs a value
        if name == "--allowed-origins" and isinstance(listed := _json_value(values[0]), list):
            values = [*map(str, listed), *values[1:]]
            self._note(f"{name} {flag.values[0]}", f"is read as {' '.join(values) or 'none'}")
        read = (self._read_value(name, value, action) for value in values)
        return [f"{name}={value}" for value in read if value is not None]

    def _read_value(self, name: str, value: str, action: argparse.Action) -> str | None:
        """Our spelling of a value, or `None` if the flag is to be left out."""
        choices: Iterable[str] = action.choices or ()
        if value in choices:
            return value
        ours, why = value.lower() if value.lower() in choices else value, ""
        for reading in VALUES.get(name, ()) if ours not in choices else ():
            if any(fnmatchcase(value.lower(), each) for each in reading.theirs.split()):
                ours, why = reading.ours, reading.why
                break
        if ours is not None and choices and ours not in choices:
            advice = VALUE_ADVICE.get(name, f"choose from {', '.join(choices)}")
            self.refusals.append(f"{name} {value} is not supported; {advice}")
        elif ours is not None and action.type is int:
            try:
                ours = str(parse_size(ours))
            except ValueError:
                self.refusals.append(f"{name} must be a whole number or a size like 32k: {value!r}")
        if ours != value:
            change = "is left out" if ours is None else f"is read as {name} {ours}"
            self._note(f"{name} {value}", change, why)
        return ours

    def _note(self, subject: str, change: str, why: str = "") -> None:
        self.remarks.notes.append(f"{subject} {change}" + f": {why}" * bool(why))


def _starts_a_flag(word: str) -> bool:
    return word == "--" or bool(_FLAG.fullmatch(word))


def _json_value(text: str) -> Any:
    """Text that is neither JSON nor a size stands for itself."""
    for parse in json.loads, parse_size:
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return text


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for key, value in part.items():
        if isinstance(value, dict) and isinstance(whole.get(key), dict):
            _merge(whole[key], value)
        else:
            whole[key] = value
