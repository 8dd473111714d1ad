"""Writing files so that a crash leaves the old one or the new one, and reading versioned ones back."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from promptopt.errors import DamagedFile, RunError, UserError
from promptopt.runs import migrate

Stored = TypeVar("Stored", bound=BaseModel)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failed write."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact."
        ) from error


def private(path: str, flags: int) -> int:
    """Open a file for `open`, and let only its owner read it if it is new."""
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file that only its owner may read, since most of what promptopt stores holds the user's texts."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with open(partial, "wb", opener=private) as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def to_json(record: BaseModel) -> str:
    return record.model_dump_json(indent=2) + "\n"


def check_format(found: object, path: Path) -> None:
    if isinstance(found, int) and found > migrate.FORMAT:
        raise UserError(f"{path} has format {found}, from a newer promptopt. Upgrade to read it.")


def read_record(path: Path, kind: type[Stored]) -> Stored:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged or is not JSON: {error}.") from error
    if not isinstance(content, dict) or "format" not in content:
        raise UserError(f"{path} was not written by promptopt: it has no `format`.")
    check_format(content["format"], path)
    try:
        return kind.model_validate(migrate.upgraded(kind.__name__, content, path))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise UserError(f"{path} is not a promptopt {kind.__name__.lower()}: {field}: {first['msg']}.") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a promptopt {kind.__name__.lower()}: {error!r}.") from error
