"""Keeping an endpoint's secrets out of stored settings, and away from servers that the user has not named."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from promptopt.errors import UserError

KEY_VARIABLE = "PROMPTOPT_API_KEY"
PROPOSER_KEY_VARIABLE = "PROMPTOPT_PROPOSER_API_KEY"
OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
# A URL holds the placeholder in place of a secret part of its path, and the variable holds that part.
URL_PLACEHOLDER = "{secret}"
URL_VARIABLE = "PROMPTOPT_URL_SECRET"
PROPOSER_URL_VARIABLE = "PROMPTOPT_PROPOSER_URL_SECRET"
VARIABLES = (KEY_VARIABLE, PROPOSER_KEY_VARIABLE, OPENAI_KEY_VARIABLE, URL_VARIABLE, PROPOSER_URL_VARIABLE)

_SECRET = re.compile(
    # A JSON field that is named as a secret.
    r'("key|"token|auth|authorization|credentials?|headers|password|secret)":'
    r'|(access|api|auth|bearer|hf|private|secret|session|subscription)[-_]?(key|token)":'
    # A shell variable of that kind, unless its value comes from another variable or from a command.
    r"""|(key|token|password|secret)=["']?[^$"']"""
    # A value that is shaped like a well-known provider's key.
    r"|\b(sk-|hf_|gsk_|AIza|Bearer )[\w-]{16,}",
    re.IGNORECASE,
)
# The routes and the models' names in a path are short words and numbers. These are neither.
_SECRET_IN_PATH = re.compile(
    r"[A-Za-z]{20}|(?=[A-Za-z]*\d)[A-Za-z\d]{10}|(?:[a-z]+[A-Z]+){4}|(?:[A-Za-z]+\d+){3}"
    r"|(?i:^(?:sk|pk|hf|gsk)[-_]|secret|password|(?:key|token)(?![a-z]))"
)
# A part of a path with such a name is followed by the key itself.
_KEY_NAMES = ("key", "token", "secret", "apikey", "api-key", "api_key")
# What this process was told, which holds even where nothing can be written.
_approvals: set[Path] = set()


def default_folder() -> Path:
    """Return the folder of the cache and of the approvals."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PROMPTOPT_CACHE") or Path(base) / "promptopt")


def secret_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def check_no_secret(setting: str, text: str) -> None:
    """Refuse a setting that seems to hold a key, without repeating it."""
    if _holds_secret(text):
        raise UserError(
            f"{setting} is stored with the run, so it may hold no key or password. "
            f"Keep secrets in environment variables, and the endpoint's key in {KEY_VARIABLE}."
        )


def check_no_secret_in_path(url: str) -> None:
    if shown_url(url) != url:
        raise UserError(
            f"task_lm.url is stored with the run, and a part of its path looks like a key. Write {URL_PLACEHOLDER} in "
            f"its place, as in 'task_lm.url={shown_url(url)}', and put that part in the variable {URL_VARIABLE}."
        )


def shown_url(url: str | None) -> str:
    """The placeholder replaces the path from its first part that may be a key to its last."""
    parts = (url or "").split("/")
    secret = [index for index, part in enumerate(parts) if index > 2 and _is_secret_part(part, parts[index - 1])]
    if secret:
        parts[secret[0] : secret[-1] + 1] = [URL_PLACEHOLDER]
    return "/".join(parts)


def approve(url: str) -> None:
    """Record that the user has named this URL, so that the keys which are set now may go there, also later."""
    for secret in filter(None, map(secret_in, VARIABLES)):
        file = _approval(url, secret)
        _approvals.add(file)
        with suppress(OSError):
            file.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.parent.mkdir(mode=0o700, exist_ok=True)
            file.touch(mode=0o600)


def is_approved(url: str, secret: str) -> bool:
    file = _approval(url, secret)
    return file in _approvals or os.path.exists(file)  # noqa: PTH110 (an unreadable folder must not raise)


def _approval(url: str, secret: str) -> Path:
    """An approval is an empty file. Its name is a hash, which nobody can make without the key."""
    address = url.rstrip("/")
    return default_folder() / "endpoints" / hashlib.sha256(json.dumps([address, secret]).encode()).hexdigest()


def _holds_secret(text: str) -> bool:
    # Local servers take placeholders such as `none`, which are ordinary values too.
    return bool(_SECRET.search(text)) or any(len(key) >= 8 and key in text for key in map(secret_in, VARIABLES))


def _is_secret_part(part: str, previous: str) -> bool:
    text = unquote(part).replace(URL_PLACEHOLDER, "")
    if not text or text.lower() in _KEY_NAMES:
        return False
    return previous.lower() in _KEY_NAMES or bool(_SECRET_IN_PATH.search(text)) or _holds_secret(text)
