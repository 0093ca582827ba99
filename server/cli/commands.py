"""What each command does. Each imports only what it needs, so that some run without FastAPI."""

import json
import logging
import os
import signal
from contextlib import ExitStack, closing
from dataclasses import fields

from ...engine.config import EngineConfig
from ...engine.errors import StartupError
from ...engine.settings import flag_of
from ..config import ReplicaConfig, ServerConfig
from .bench import run_bench
from .flags import Settings, pick
from .loadgen import SAMPLING
from .vllm_config import with_variables

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve(settings: Settings) -> None:
    from ...engine.config import SliceConfig
    from ..launch.serve import serve

    settings = with_variables(settings)
    config, flags = pick(EngineConfig, settings), pick(ServerConfig, settings)
    serve(config, flags, pick(SliceConfig, settings), pick(ReplicaConfig, settings))


def chat(settings: Settings) -> None:
    from .chat import converse
    from .client import RemoteClient

    flags = pick(ServerConfig, settings)
    options = {name: settings[name] for name in ("temperature", "max_tokens") if name in settings}
    with ExitStack() as stack:
        if "url" in settings:
            local = {field.name for field in fields(EngineConfig)} - {"model"}
            if given := local & settings.keys():
                raise StartupError(f"{flag_of(min(given))} does not apply with --url")
            server = RemoteClient(settings["url"], next(iter(flags.api_key), None))
            options["model"] = settings.get("model") or server.first_model()
        else:
            from ...engine import engine
            from ..launch.in_process import LocalRoutes

            config = pick(EngineConfig, {"model": CHAT_MODEL, "max_num_seqs": 1} | settings)
            logging.getLogger(__name__).info("Loading %s; a first run compiles it", config.model)
            stack.callback(engine.logger.setLevel, engine.logger.level)
            engine.logger.setLevel(logging.WARNING)  # hides the start-up lines meant for operators
            server = stack.enter_context(closing(LocalRoutes(config, flags)))
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Ctrl-C now stops one reply
        converse(server.call, options, settings.get("system"))


def batch(settings: Settings) -> None:
    from ..batch.run import run_batch

    def interrupt(number: int, _: object) -> None:
        os.write(2, b"\nInterrupted; run the same command to resume\n")
        os._exit(128 + number)  # the output survives a kill, so there is nothing to tidy

    signal.signal(signal.SIGINT, interrupt)
    config, flags = pick(EngineConfig, settings), pick(ServerConfig, settings)
    files = settings["input_file"], settings["output_file"]
    run_batch(config, flags, *files, pick(ReplicaConfig, settings))


def convert(settings: Settings) -> None:
    from ...engine.tools.convert import convert

    signal.signal(signal.SIGINT, signal.default_int_handler)  # Ctrl-C now lets it clean up
    convert(pick(EngineConfig, settings), settings["out"], overwrite=settings["overwrite"])


def plan(settings: Settings) -> None:
    from ...engine.tools.plan.report import make_plan

    if (target := settings.get("target", settings.get("slice"))) is None:
        raise StartupError("name a --target, or a --config that has a slice")
    config = pick(EngineConfig, settings | {"load_format": "dummy"})
    report = make_plan(config, target, pick(ReplicaConfig, settings).data_parallel_size)
    print(json.dumps(report.as_dict(), indent=2) if settings["json"] else report.as_text())
    if report.problem:
        raise StartupError(report.problem)


def bench(settings: Settings) -> None:
    run_bench(settings)


def doctor(settings: Settings) -> None:
    from ...engine.tools.doctor.report import examine

    logging.getLogger("tokenloom").setLevel(logging.ERROR)
    sampling = {
        "greedy": SAMPLING["greedy"],
        "filtered": SAMPLING["plain"],
        "every option": SAMPLING["everything"],
        "every option but min_p": SAMPLING["wide"],
    }
    bench = sampling if settings["bench"] else None
    if failed := examine(lambda line: print(line, flush=True), bench):
        raise StartupError(f"{failed} of the checks failed")
