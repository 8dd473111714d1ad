"""Show the tasks, models, learners and other presets."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(arguments: Namespace) -> int:
    from promptopt.config import presets
    from promptopt.config.overrides import GROUPS
    from promptopt.runs.formatting import aligned

    tables = [[[f"{group}={name}", about] for name, about in presets(group).items()] for group in GROUPS]
    print("\n\n".join(aligned(rows, left=(0, 1)) for rows in tables))
    return 0
