"""The endpoints that the user names, which are the only ones that get the user's keys."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from promptopt.config.overrides import CONFIG, Overrides, split, unquote, with_config
from promptopt.models.checks import about_the_proposer, check_url
from promptopt.models.keys import approve, check_no_secret_in_path


def approve_urls(overrides: Overrides) -> None:
    """The overrides must be the user's own, and never those that a run or a sweep has stored.

    A URL that holds a secret is refused here, before a sweep can print it in the name of a job.
    """
    files = split(overrides[CONFIG], ",") if CONFIG in overrides else []
    for given in [with_config(overrides | {CONFIG: file}) for file in files] or [overrides]:
        for key in ("task_lm.url", "proposer.url"):
            with about_the_proposer() if key == "proposer.url" else nullcontext():
                for url in _urls(given.get(key, "null")):
                    check_url(url)
                    check_no_secret_in_path(url)
                    approve(url)


def _urls(value: str) -> Iterator[str]:
    """A sweep may list several. One that refers to another setting is left to the checks of the whole config."""
    for choice in split(value, ","):
        with suppress(OmegaConfBaseException):
            if choice != "null":
                yield str(OmegaConf.create({"url": unquote(choice)}).url)
