"""Arguments that several commands take."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path


def add_overrides(parser: ArgumentParser, about: str, metavar: str = "KEY=VALUE") -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar=metavar, help=about)


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="your own YAML file of settings")


def add_folder(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="RUN_OR_SWEEP", help="its folder")


def overrides_of(arguments: Namespace) -> dict[str, str]:
    """Those of the `--config` file, and over them those that were typed."""
    from promptopt.config import overrides

    file = getattr(arguments, "config", None)
    return (overrides.from_file(file) if file else {}) | overrides.from_arguments(arguments.overrides)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)
