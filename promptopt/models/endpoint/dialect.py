"""Providers disagree on the fields of a request. This adapts a request to what one server accepts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from promptopt.models.endpoint.replies import JsonRequest

# The output tokens that a reasoning model gets for its thought, on top of those for the answer.
REASONING_TOKENS = 4096
# Each change to a request is named by the warning that tells the user of it.
RENAME_LIMIT = "The server wants max_completion_tokens in place of max_tokens, so requests now use that name."
ALLOW_REASONING = (
    f"The model reasons before it answers, so each request now allows {REASONING_TOKENS:,} more output tokens. "
    "To spend less, limit its reasoning with task_lm.extra, as docs/how-to/endpoints.md shows."
)
# The fields that a run can do without. Of two that a refusal names together, the earlier one goes.
OPTIONAL = ("seed", "temperature", "top_p")


def adapted(request: JsonRequest, changes: frozenset[str], extra: Mapping[str, Any]) -> JsonRequest:
    """The user's `extra` fields replace promptopt's, and a null removes any but the limit."""
    sent = {name: value for name, value in request.items() if _omit(name, request) not in changes}
    if ALLOW_REASONING in changes and "logprobs" not in request:
        sent["max_tokens"] += REASONING_TOKENS
    # Ollama ignores max_completion_tokens, so the limit goes as max_tokens too, until a server refuses that name.
    limit = extra.get("max_completion_tokens") or extra.get("max_tokens") or sent.get("max_tokens")
    limits = {"max_tokens": None, "max_completion_tokens": limit} if RENAME_LIMIT in changes else {"max_tokens": limit}
    return {name: value for name, value in (sent | dict(extra) | limits).items() if value is not None}


def remedies(request: JsonRequest, refusal: str) -> Iterator[str]:
    """The changes that might get a request past this refusal."""
    if "max_completion_tokens" in refusal and "messages" in request:
        yield RENAME_LIMIT
    if re.search(r"max_\w*tokens.{0,80}(below min|at least)", refusal):  # the model needs room to reason
        yield ALLOW_REASONING
    yield from (_omit(name, request) for name in OPTIONAL if re.search(rf"\b{name}\b", refusal, re.IGNORECASE))


def _omit(name: str, request: JsonRequest) -> str:
    # Claude refuses a temperature only beside top_p, and greedy requests should keep theirs.
    kind = "sampled" if "top_p" in request else "greedy"
    return f"The server refuses {name}, so {kind} requests now leave it out. Replies may differ from run to run."
