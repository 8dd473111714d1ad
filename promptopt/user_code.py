"""Functions and classes that a setting names as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isclass, isfunction
from pathlib import Path
from typing import Any

from promptopt.errors import UserError


def find(key: str, name: str, what: str = "function") -> Callable[..., Any]:
    """The function or class that the setting `key` names. This runs the user's file."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute.isidentifier():
        raise UserError(f"{key} is {name!r}. Write it as file.py:{what} or module:{what}.")
    path = Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise UserError(f"{key}={name}: there is no file {path}.")
    with explained(f"Could not import {key}={name}:"):
        module = _run_file(path) if source.endswith(".py") else importlib.import_module(source)
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        wanted = isfunction if what == "function" else isclass
        known = [each for each, value in vars(module).items() if wanted(value) and each[0] != "_"]
        raise UserError(f"{source} has no {what} {attribute}. It has: {', '.join(known) or 'none'}.")
    return found


def absolute(name: str) -> str:
    """The name with any file as an absolute path."""
    file, _, attribute = name.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{attribute}" if file.endswith(".py") else name


@contextmanager
def explained(opening: str) -> Iterator[None]:
    """Report a failure of the user's code with the last line of their own file that it passed through."""
    try:
        yield
    except (Exception, SystemExit) as error:
        package = str(Path(__file__).parent)
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(package)
        ]
        own = [frame for frame in frames if frame.filename == frames[0].filename and "importlib" not in frame.filename]
        place = f" ({own[-1].filename}, line {own[-1].lineno}: {own[-1].line})" if own else ""
        raise UserError(f"{opening} {type(error).__name__}: {error}{place}") from error


def _run_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"_promptopt_user_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As for a script, the files beside it can be imported.
    if (folder := str(path.parent.absolute())) not in sys.path:
        sys.path.append(folder)
    # Compiled afresh, since Python's bytecode cache misses an edit made within a second.
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return module
