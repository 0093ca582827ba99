"""The `tokenloom` command. It imports the engine only once the arguments have parsed."""

import argparse
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields
from importlib.metadata import version


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `EngineConfig`, which holds the defaults and checks the values."""
    model = parser.add_argument_group("model")
    model.add_argument("model", metavar="MODEL", help="a Hugging Face hub id or folder")
    model.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        help="auto is float32 on a CPU with room for it, and bfloat16 elsewhere",
    )
    model.add_argument(
        "--load-format",
        choices=("auto", "safetensors", "dummy"),
        help="dummy makes random weights, and needs only config.json",
    )
    model.add_argument(
        "--chat-template", metavar="FILE_OR_TEXT", help="a Jinja template, in place of the model's"
    )

    capacity = parser.add_argument_group("capacity")
    for flag, text in {
        "--max-model-len": "tokens of prompt plus output (default: the model's context)",
        "--max-num-seqs": "requests that run at once (default: 32 on a CPU, else 256)",
        "--max-num-batched-tokens": "tokens in one step (default: 256 on a CPU, else 2048)",
        "--kv-cache-tokens": "the cache's size (default: up to 2 GB on a CPU, else what is free)",
        "--block-size": "tokens in a page of the cache (default: 16)",
    }.items():
        capacity.add_argument(flag, type=int, metavar="N", help=text)
    capacity.add_argument(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse the pages of prompts that start alike (on unless turned off)",
    )

    sampling = parser.add_argument_group("sampling")
    sampling.add_argument(
        "--generation-config",
        metavar="auto|none|lmdeploy|PATH",
        help="where defaults come from (default: auto, the model's generation_config.json)",
    )
    sampling.add_argument(
        "--override-generation-config",
        metavar="JSON",
        help="""defaults that beat the file's, such as '{"temperature": 0.6}'""",
    )
    sampling.add_argument(
        "--logprobs-mode",
        choices=("raw_logprobs", "processed_logprobs"),
        help="for requests that do not say (default: raw_logprobs)",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenloom", description="LLM inference on JAX.")
    parser.add_argument("--version", action="version", version=f"tokenloom {version('tokenloom')}")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    _add_engine_flags(serve)
    chat = serve.add_argument_group("chat")
    chat.add_argument(
        "--tool-call-parser",
        choices=("auto", "hermes", "llama3_json", "mistral"),
        default="auto",
        help="how the model writes tool calls (default: as its template suggests)",
    )
    chat.add_argument(
        "--reasoning-parser",
        choices=("auto", "none", "deepseek_r1", "qwen3"),
        default="auto",
        help="either name splits <think> text off (default: only if the template has that tag)",
    )
    http = serve.add_argument_group("HTTP")
    http.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    http.add_argument("--port", type=int, default=8000, help="0 picks one (default: %(default)s)")
    http.add_argument(
        "--served-model-name",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="the names that clients may ask for (default: MODEL)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    settings = vars(build_parser().parse_args(argv))
    del settings["command"]
    _log_to_stderr()
    try:
        from ..engine.config import EngineConfig
        from ..engine.errors import StartupError
        from .serve import ServerConfig, serve

        flags = ServerConfig(*(settings.pop(field.name) for field in fields(ServerConfig)))
        try:
            serve(EngineConfig.from_settings(settings.pop("model"), settings), flags)
        except StartupError as error:
            sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("tokenloom")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
