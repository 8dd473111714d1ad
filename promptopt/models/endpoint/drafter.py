"""`proposer=endpoint`: a model behind an API that writes drafts of an instruction."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from promptopt.models.checks import about_the_proposer
from promptopt.models.endpoint.client import Client
from promptopt.models.endpoint.journal import Journal
from promptopt.models.endpoint.lm import EndpointLM
from promptopt.models.interface import Decoding, Request, Segment, Usage
from promptopt.settings import ProposerSettings, TaskLMSettings

BRIEF_TOKENS = 8192
DRAFT_TOKENS = 160
# For an endpoint, any top-k above 1 means sampling.
SAMPLING = Decoding(top_k=2, stop="", max_new_tokens=DRAFT_TOKENS, first_sentence=False)


class Drafter:
    """It sends a brief to the proposer's server, and adds the tokens to the run's."""

    def __init__(self, client: Client, journal: Journal, usage: Usage) -> None:
        self._own = Usage()
        self._usage = usage
        self._lm = EndpointLM(client, journal, self._own)
        usage.paid += self._own.paid

    def drafts(self, brief: str, count: int, seed: int) -> list[str]:
        tokens = self._own.tokens
        paid = self._own.paid
        with about_the_proposer():
            (found,) = self._lm.generate(
                [Request((Segment("prompt", brief), Segment("answer")), count, seed)], SAMPLING
            )
        self._usage.tokens += self._own.tokens - tokens
        self._usage.paid += self._own.paid - paid
        return found


@contextmanager
def open_drafter(
    settings: ProposerSettings, task_lm: TaskLMSettings, journal: Path | None, usage: Usage
) -> Iterator[Drafter | None]:
    """The proposer takes its timeout and its retries from `task_lm`."""
    if settings.kind == "none":
        yield None
        return
    own = settings.model_dump(exclude={"kind"}) | {"chat": True, "logprobs": 0, "max_length": BRIEF_TOKENS}
    with about_the_proposer():
        client = Client(task_lm.model_copy(update=own), is_proposer=True)
    with closing(client):
        yield Drafter(client, Journal(journal), usage)
