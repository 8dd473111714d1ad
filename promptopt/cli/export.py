"""Print the best prompts."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from promptopt.cli.arguments import add_folder, count
from promptopt.errors import UserError
from promptopt.interrupts import holding


def add_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--top", type=count, default=1, metavar="K", help="the K best, one a line (up to 20)")
    forms = ["text", "template", "messages", "json", "onnx"]
    parser.add_argument("--format", choices=forms, default="text", help="json has all that is needed to use it")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="for onnx; default: onnx in the run's folder")
    parser.add_argument(
        "--in-scope", action="store_true", help="for json: add the scope check, with embeddings of your labelled rows"
    )
    parser.add_argument("--int8", action="store_true", help="for onnx: smaller weights, if the predictions agree")


def run(arguments: Namespace) -> int:
    if arguments.top > 1 if arguments.format == "onnx" else arguments.output or arguments.int8:
        raise UserError("--output and --int8 are for --format onnx, and --top for the formats that are printed.")
    if arguments.in_scope and arguments.format != "json":
        raise UserError("--in-scope is for --format json.")
    if arguments.format == "onnx":
        with holding():
            from promptopt.workflows.onnx_export import export_onnx

        print(export_onnx(arguments.path, arguments.output, arguments.int8))
        return 0

    from promptopt.workflows.exports import export_lines

    for line in export_lines(arguments.path, arguments.top, arguments.format, arguments.in_scope):
        print(line)
    return 0
