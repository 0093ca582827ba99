"""`tokenloom bench`: its flags, and what each kind does. Each prints a JSON object to a line."""

import argparse
import json
from collections.abc import Callable, Iterable
from typing import Any

from .flags import Parser, Settings, add_engine_flags, pick
from .loadgen import SAMPLING, Load


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text!r}")
    return int(text)


def _add_counts(group: Any, flags: dict[str, tuple[int, str]]) -> None:
    for flag, (default, text) in flags.items():
        text += " (default: %(default)s)"
        group.add_argument(flag, type=_count, default=default, metavar="N", help=text)


def add_bench_flags(parser: Parser) -> None:
    kinds = parser.add_subparsers(title="benchmarks", metavar="KIND", required=True)

    def kind(name: str, text: str) -> Parser:
        added = kinds.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.set_defaults(kind=name)
        return added

    _add_serve_flags(kind("serve", "load any OpenAI-style server, through /v1/completions"))
    _add_engine_flags(kind("engine", "time the engine's steps beside the limits of its device"))
    sampler = kind("sampler", "time the sampling step for each option").add_argument_group("batch")
    _add_counts(
        sampler,
        {
            "--rows": (32, "of logits"),
            "--vocab": (151_936, "tokens in the vocabulary"),
            "--repeats": (15, "of which the median is taken"),
        },
    )


def _add_serve_flags(parser: Parser) -> None:
    server = parser.add_argument_group("server")
    server.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    server.add_argument("--model", dest="served", metavar="NAME", help="(default: its first)")
    server.add_argument("--api-key", nargs=1, metavar="KEY", help="(default: TOKENLOOM_API_KEY)")
    load = parser.add_argument_group("load")
    _add_counts(
        load,
        {
            "--clients": (Load.clients, "each sends a request when its last has ended"),
            "--prompt": (Load.prompt, "random tokens in each prompt"),
            "--output": (Load.output, "tokens in each reply"),
            "--vocab": (Load.vocab, "prompts use the ids below this"),
        },
    )
    load.add_argument("--requests", type=_count, metavar="N", help="(default: 2 for each client)")
    load.add_argument("--sampling", choices=SAMPLING, help=f"(default: {Load.sampling})")
    load.add_argument(
        "--schema-every", type=_count, metavar="N", help="every Nth request has a JSON schema"
    )


def _add_engine_flags(parser: Parser) -> None:
    load = parser.add_argument_group("load")
    load.add_argument(
        "--rows", type=_count, nargs="+", default=[1, 16], metavar="N", help="(default: 1 16)"
    )
    _add_counts(load, {"--context": (1024, "tokens in each prompt"), "--steps": (32, "to time")})
    load.add_argument(
        "--sampling", choices=SAMPLING, nargs="+", default=["greedy"], help="(default: greedy)"
    )
    add_engine_flags(parser)


def _serve(settings: Settings) -> Iterable[dict[str, Any]]:
    from ..config import ServerConfig
    from .client import RemoteClient
    from .loadgen import run_load

    remote = RemoteClient(settings["url"], next(iter(pick(ServerConfig, settings).api_key), None))
    yield run_load(remote, settings.get("served") or remote.first_model(), pick(Load, settings))


def _engine(settings: Settings) -> Iterable[dict[str, Any]]:
    from ...engine.config import EngineConfig
    from ...engine.tools.bench.steps import bench_engine

    sampling = {name: SAMPLING[name] for name in settings["sampling"]}
    sizes = settings["rows"], settings["context"], settings["steps"]
    return bench_engine(pick(EngineConfig, settings), *sizes, sampling)


def _sampler(settings: Settings) -> Iterable[dict[str, Any]]:
    from ...engine.tools.bench.sampler import bench_sampler

    sizes = settings["rows"], settings["vocab"], settings["repeats"]
    return bench_sampler(*sizes, SAMPLING["everything"])


_KINDS: dict[str, Callable[[Settings], Iterable[dict[str, Any]]]] = {
    "serve": _serve,
    "engine": _engine,
    "sampler": _sampler,
}


def run_bench(settings: Settings) -> None:
    for record in _KINDS[settings["kind"]](settings):
        print(json.dumps(record), flush=True)
