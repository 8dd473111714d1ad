"""Ctrl-C and SIGTERM: they stop long work at once, but never leave a step half taken."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the work."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = 128 + number


class _State(threading.local):
    """Whether signals are being held, and the one that is waiting."""

    held = False
    pending: int | None = None


_state = _State()


@contextmanager
def catching_signals() -> Iterator[None]:
    """Turn both signals into `Interrupted`, and a hang-up too, unless `nohup` hides it. Only the main thread can."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, _on_signal) for number in numbers if in_main}
    try:
        yield
    finally:
        _state.pending = None
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def holding(held: bool = True) -> Iterator[None]:
    """Keep a signal waiting until the block ends, or with `held=False`, let it through inside such a block."""
    before = _state.held
    _state.held = held
    try:
        _deliver()
        yield
    finally:
        _state.held = before
    _deliver()


def _on_signal(number: int, frame: object) -> None:
    _state.pending = number
    _deliver()


def _deliver() -> None:
    if _state.pending is not None and not _state.held:
        number = _state.pending
        _state.pending = None
        raise Interrupted(number)
