"""What `train` and `resume` print when a run or a sweep ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from promptopt.config.overrides import Overrides
from promptopt.interrupts import holding
from promptopt.runs.folder import RunFolder, RunInterrupted
from promptopt.runs.summary import run_summary
from promptopt.runs.sweep import sweep_table
from promptopt.sweeps.running import run_sweep
from promptopt.sweeps.tuning import best_trial


def show_run(folder: RunFolder) -> None:
    print(f"{run_summary(folder.result())}\nSaved in {folder.path}")


@contextmanager
def showing_best_so_far() -> Iterator[None]:
    try:
        yield
    except RunInterrupted as interrupt:
        show_run(interrupt.folder)
        raise


def run_and_show_sweep(path: Path, changes: Overrides) -> int:
    def show(last_line: str) -> None:
        print("\n\n".join(filter(None, [sweep_table(path), best_trial(path), last_line])))

    try:
        with holding():
            import torch  # noqa: F401
        succeeded = run_sweep(path, changes)
    except KeyboardInterrupt:
        show(f"To finish the sweep: promptopt resume {path}")
        raise
    show(f"Saved in {path}")
    return 0 if succeeded else 1
