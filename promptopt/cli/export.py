"""Print the best prompts."""

from argparse import ArgumentParser, Namespace

from promptopt.cli.arguments import add_folder, count


def add_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--top", type=count, default=1, metavar="K", help="the K best, one a line (up to 20)")
    forms = ["text", "template", "messages", "json"]
    parser.add_argument("--format", choices=forms, default="text", help="json has all that is needed to use it")


def run(arguments: Namespace) -> int:
    from promptopt.workflows.exports import export_lines

    for line in export_lines(arguments.path, arguments.top, arguments.format):
        print(line)
    return 0
