"""The command line. This file has the arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from promptopt.errors import UserError


def add_overrides(parser: ArgumentParser, about: str, metavar: str = "KEY=VALUE") -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar=metavar, help=about)


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="your own YAML file of settings; may be repeated. With -m, a.yaml,b.yaml sweeps over them",
    )


def add_folder(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="RUN_OR_SWEEP", help="its folder")


def add_asking(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--min-confidence", type=float, metavar="P", help="leave a row unanswered below this probability"
    )
    parser.add_argument("--in-scope", action="store_true", help="leave a row unanswered if it is unlike every class")


def overrides_of(arguments: Namespace) -> dict[str, str]:
    """Those of the `--config` files, and then those that were typed. A later one wins.

    The user has thereby named any endpoint among them, which may then get the user's key.
    """
    from promptopt.config import overrides
    from promptopt.config.compose import approve_urls

    def read(path: Path) -> dict[str, str]:
        is_swept = getattr(arguments, "multirun", False) and "," in str(path) and not path.exists()
        return {overrides.CONFIG: str(path)} if is_swept else overrides.from_file(path)

    given = [*map(read, getattr(arguments, "config", [])), overrides.from_arguments(arguments.overrides)]
    if sum(overrides.CONFIG in each for each in given) > 1:
        raise UserError("A sweep can go over only one list of files. Join the lists, or sweep over keys instead.")
    merged = {key: value for each in given for key, value in each.items()}
    approve_urls(merged)
    return merged


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)
