"""The `tokenloom` command. It imports JAX only once the arguments have parsed."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ...engine.errors import StartupError
from ..logs import log_to_stderr
from .bench import add_bench_flags
from .flags import (
    BATCH_SETTINGS,
    ENGINE_SETTINGS,
    add_chat_flags,
    add_engine_flags,
    add_serve_flags,
    flag_options,
)
from .translate import Remarks, TranslatingParser

INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenloom", description="LLM inference on JAX.")
    parser.add_argument("--version", action="version", version=f"tokenloom {version('tokenloom')}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=TranslatingParser
    )

    def command(name: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.set_defaults(command=name)
        added.translates = name in ("serve", "plan", "batch", "chat")
        return added

    add_serve_flags(command("serve", "serve a model over HTTP"))

    chat = command("chat", "talk to a model in the terminal, in this process or on a server")
    talk = chat.add_argument_group("conversation")
    talk.add_argument("--url", help="an OpenAI-style server, in place of loading MODEL here")
    talk.add_argument("--api-key", nargs=1, metavar="KEY", help="(default: TOKENLOOM_API_KEY)")
    talk.add_argument("--system", metavar="TEXT", help="a system prompt")
    talk.add_argument("--temperature", type=float, metavar="T", help="(default: the model's)")
    talk.add_argument("--max-tokens", type=int, metavar="N", help="in each reply")
    add_engine_flags(chat)

    batch = command("batch", "run a file in OpenAI's batch format, with no server")
    both = batch.add_argument_group("files")
    both.add_argument("-i", "--input-file", required=True, type=Path, metavar="IN.jsonl")
    both.add_argument(
        "-o",
        "--output-file",
        required=True,
        type=Path,
        metavar="OUT.jsonl",
        help="if it exists, the batch resumes from it",
    )
    add_engine_flags(batch, BATCH_SETTINGS)
    add_chat_flags(batch)

    convert = command("convert", "write a model as a self-contained Orbax checkpoint")
    source = convert.add_argument_group("model")
    source.add_argument("model", metavar="MODEL", help="a hub id, a folder or a checkpoint")
    for name in "revision", "quantization":
        source.add_argument(f"--{name}", **flag_options(ENGINE_SETTINGS[name]))
    stored_as = "to store it and serve it in (default: auto, which stores each tensor as it is)"
    source.add_argument(
        "--dtype", **flag_options(replace(ENGINE_SETTINGS["dtype"], help=stored_as))
    )
    output = convert.add_argument_group("output")
    output.add_argument("out", metavar="OUT", help="a new folder, or a bucket URL")
    output.add_argument("--overwrite", action="store_true", help="replace a checkpoint at OUT")

    plan = command("plan", "say whether a model fits a slice or a GPU, without one")
    planning = plan.add_argument_group("plan")
    planning.add_argument(
        "--target", help="such as v6e-8, v5p-16, h100 or h100-4 (default: the config's slice)"
    )
    planning.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_serve_flags(plan)

    add_bench_flags(command("bench", "measure a server, the engine or the sampler"))
    doctor = command("doctor", "check the kernels, the sampler and the sharding on this machine")
    doctor.add_argument(
        "--bench",
        action="store_true",
        help="also time decoding, prefill and the sampler, beside the devices' limits",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    flags = vars(build_parser().parse_args(argv))
    # While libraries load they may swallow a KeyboardInterrupt, or turn it into another error.
    signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    log_to_stderr()
    flags.pop("remarks", Remarks()).apply()  # libraries read their variables as they load
    from . import commands
    from .config_file import apply_config

    try:
        getattr(commands, flags.pop("command"))(apply_config(flags))
    except StartupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # as after `| head`; Python would complain again as it flushed
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
