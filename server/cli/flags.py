"""Groups of flags. None has a default here, so that a config file can fill in what is not given."""

import argparse

Parser = argparse.ArgumentParser


def add_source_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--revision", help="a branch, tag or commit of a hub model")
    group.add_argument(
        "--quantization", choices=("int8",), help="int8 weights, by output channel (default: none)"
    )


def add_engine_flags(parser: Parser) -> None:
    """One flag for each field of `EngineConfig`, which holds the defaults and checks the values."""
    model = parser.add_argument_group("model")
    model.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face hub id or folder, or a converted checkpoint",
    )
    model.add_argument(
        "--config",
        metavar="NAME_OR_FILE",
        help="a shipped config, such as v6e-8-llama-3.3-70b, or a TOML file; flags beat it",
    )
    add_source_flags(model)
    model.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16"),
        help="auto loses nothing of the checkpoint on a CPU with room, and is bfloat16 elsewhere",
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
        "--block-size": "tokens in a page of the cache (default: 16; on a TPU, 64 or more)",
    }.items():
        capacity.add_argument(flag, type=int, metavar="N", help=text)
    capacity.add_argument(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse the pages of prompts that start alike (on unless turned off)",
    )

    devices = parser.add_argument_group("devices")
    devices.add_argument(
        "--tensor-parallel-size",
        type=int,
        metavar="N",
        help="devices to split the model over (default: as many as its heads divide among)",
    )
    devices.add_argument(
        "--attention-backend",
        choices=("auto", "xla", "cpu", "tpu", "gpu"),
        help="xla uses no kernel of ours (default: auto, the platform's kernels)",
    )
    devices.add_argument(
        "--step-timeout",
        type=int,
        metavar="SECONDS",
        help="a step that takes longer counts as a stalled device (default: 300)",
    )
    devices.add_argument(
        "--profile-dir", metavar="DIR", help="write a JAX profiler trace of the first 100 steps"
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


def add_chat_flags(parser: Parser) -> None:
    chat = parser.add_argument_group("chat")
    chat.add_argument(
        "--tool-call-parser",
        choices=("auto", "hermes", "llama3_json", "mistral"),
        help="how the model writes tool calls (default: as its template suggests)",
    )
    chat.add_argument(
        "--reasoning-parser",
        choices=("auto", "none", "deepseek_r1", "qwen3"),
        help="either name splits <think> text off (default: only if the template has that tag)",
    )
    chat.add_argument(
        "--served-model-name",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="the names that clients may ask for (default: MODEL)",
    )


def add_serve_flags(parser: Parser) -> None:
    add_engine_flags(parser)
    add_chat_flags(parser)
    http = parser.add_argument_group("HTTP")
    http.add_argument("--host", help="(default: 127.0.0.1)")
    http.add_argument("--port", type=int, help="0 picks one (default: 8000)")
    http.add_argument(
        "--api-key",
        action="extend",
        nargs="+",
        metavar="KEY",
        help="clients must send one of these (default: TOKENLOOM_API_KEY, or else none)",
    )
    http.add_argument(
        "--allowed-origins",
        action="extend",
        nargs="+",
        metavar="ORIGIN",
        help="web pages that may call the server (default: none, so CORS is off)",
    )
    for flag, text in {
        "--max-waiting-requests": "choices that may queue, before a 429 (default: 16384)",
        "--max-body-bytes": "in one request, before a 413 (default: 32 MiB)",
        "--drain-seconds": "for running requests to finish in, after SIGTERM (default: 25)",
    }.items():
        http.add_argument(flag, type=int, metavar="N", help=text)

    hosts = parser.add_argument_group("several hosts (a TPU VM finds these by itself)")
    hosts.add_argument("--coordinator-address", metavar="HOST:PORT", help="on the host with id 0")
    hosts.add_argument("--num-processes", type=int, metavar="N", help="one for each host")
    hosts.add_argument("--process-id", type=int, metavar="I", help="0 leads, and serves HTTP")
