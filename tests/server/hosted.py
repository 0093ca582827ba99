"""The real application and HTTP server, on a thread of this process.

It starts in a tenth of the time that `process.serving` takes, since nothing is imported or compiled
again. Tests of signals, exit codes and memory need that one.
"""

import logging
import signal
import socket
import threading
from contextlib import ExitStack, closing, contextmanager

from tests.engine.helpers import wait_until
from tests.server.process import Server
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.engine import start_engine
from tokenloom.server.app.app import create_app
from tokenloom.server.cli import build_parser
from tokenloom.server.cli.config_file import apply_config
from tokenloom.server.cli.flags import pick
from tokenloom.server.config import ServerConfig
from tokenloom.server.launch import http_server


@contextmanager
def logging_to(file):
    logger, handler = logging.getLogger("tokenloom"), logging.FileHandler(file)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield file
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()


@contextmanager
def hosting(model, folder, *flags, scripted=None, port=0, wrap=lambda app: app):
    """As `serving`. With `scripted`, a `ScriptedEngine`, no model is loaded.

    `wrap` may put middleware round the application.
    """
    arguments = ["serve", str(model), "--served-model-name", "m", *flags]
    settings = apply_config(vars(build_parser().parse_args(arguments)))
    with ExitStack() as stack:
        log = stack.enter_context(logging_to(folder / "server.log"))
        if scripted is None:
            engine = stack.enter_context(closing(start_engine(pick(EngineConfig, settings))))
            client, tokenizer = engine.client, engine.tokenizer
        else:
            client, tokenizer = scripted, scripted.tokenizer
        config = pick(ServerConfig, {"drain_seconds": 0} | settings)
        server = http_server.Server(
            create_app(client, tokenizer, str(model), config), client, config
        )
        server.config.app = wrap(server.config.app)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        stack.callback(thread.join)
        stack.callback(server.handle_exit, signal.SIGTERM, None)
        wait_until(lambda: server.started)
        yield Server(None, log, url)
