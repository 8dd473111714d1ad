"""Every answer that a run has paid for, written down as it arrives, so that a resumed run asks for none again."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from promptopt.errors import RunError, UserError

FORMAT = 1


class Entry(NamedTuple):
    """The scores or the text that were read from one reply, and the tokens that it cost."""

    answer: Any
    tokens: int


class Journal:
    """A run's answers, in a JSON Lines file: a header, then `[key, answer, tokens]`.

    Without a path, nothing is kept.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        # A kill may have cut the last line short, so the next one starts on a line of its own.
        self._start = json.dumps({"format": FORMAT}) + "\n"
        if path is not None and path.is_file():
            self._start = "\n"
            for line in path.read_bytes().splitlines():
                self._read(line)

    def add(self, key: str, entry: Entry) -> None:
        if self.path is None:
            return
        try:
            self.path.touch(0o600)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(self._start + json.dumps([key, *entry]) + "\n")
        except OSError as error:
            raise RunError(f"Could not write {self.path}: {error.strerror}. What was saved is intact.") from error
        self._start = ""
        self.entries[key] = entry

    def _read(self, line: bytes) -> None:
        try:
            content = json.loads(line)
        except ValueError:
            return
        match content:
            case {"format": int(version)} if version > FORMAT:
                raise UserError(f"{self.path} has format {version}, from a newer promptopt. Upgrade to read it.")
            case [str(key), answer, int(tokens)]:
                self.entries[key] = Entry(answer, tokens)
