"""Answer requests over HTTP, as Text Embeddings Inference does."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli import add_asking, add_overrides, overrides_of
from promptopt.cli.predict import asked_export, settings_for
from promptopt.errors import UserError, require
from promptopt.interrupts import holding

EPILOG = """example:
  promptopt serve RUN --port 8080
  curl localhost:8080/predict -H 'content-type: application/json' -d '{"inputs": "I was charged twice"}'"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = EPILOG
    parser.add_argument("path", type=Path, metavar="RUN", help="a run's folder or an exported JSON file")
    add_overrides(parser, "device or task_lm.url")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=int, default=8080, help="default: 8080; 0 takes any free one")
    add_asking(parser)
    parser.add_argument("--explain", action="store_true", help="let requests ask for the nearest training texts")


def run(arguments: Namespace) -> int:
    for package in ("fastapi", "uvicorn"):
        require(package, "promptopt serve", "serve")
    path = arguments.path
    overrides = overrides_of(arguments)
    export, usual = asked_export(arguments)
    settings = settings_for("serve", export, overrides)
    if not export.predicts:
        raise UserError(f"{path} had no task LM, so there is nothing to serve. Use `export`.")
    with holding():
        from promptopt.serving import serve
        from promptopt.workflows.inference import SavedPredictor

    serve(SavedPredictor(path, export, settings.device, settings.task_lm.url), arguments.host, arguments.port, usual)
    return 0
