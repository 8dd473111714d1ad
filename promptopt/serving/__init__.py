"""`promptopt serve`: a saved run behind HTTP."""

import logging
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from promptopt.config.overrides import Overrides
from promptopt.errors import UserError
from promptopt.serving.app import make_app
from promptopt.serving.limits import MAX_CONNECTIONS, TimedConnection
from promptopt.workflows.asking import Asking
from promptopt.workflows.exports import read_export
from promptopt.workflows.inference import SavedPredictor
from promptopt.workflows.predicting import settings_for

log = logging.getLogger(__name__)


def serve(path: Path, overrides: Overrides, host: str, port: int, usual: Asking) -> None:
    """The port is taken first, so that one in use is told before the models load. Requests wait until they have."""
    export = read_export(path)
    usual.check(path, export)
    settings = settings_for("serve", export, overrides)
    if not export.predicts:
        raise UserError(f"{path} had no task LM, so there is nothing to serve. Use `export`.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Choose another --port or --host.") from None
    with listener:
        # Without this, a reply's body waits 40 ms behind its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        saved = SavedPredictor(path, export, settings.device, settings.task_lm.url)
        saved.load()
        app = make_app(saved, usual, path.resolve().name)
        name = f"[{host}]" if ":" in host else host
        if ip_address(listener.getsockname()[0]).is_loopback:
            # A web page can reach loopback through a name of its own, which its requests then carry.
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=[name, "localhost", "127.0.0.1", "[::1]"])
        address = f"http://{name}:{listener.getsockname()[1]}"
        log.info("Serving %s at %s. POST to /predict, or open %s/docs", path, address, address)
        config = uvicorn.Config(
            app,
            http=TimedConnection,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
            log_level="warning",
            access_log=False,
            lifespan="off",
        )
        # On a signal, uvicorn finishes the requests in hand, and then raises the signal again.
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
