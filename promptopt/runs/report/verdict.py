"""The first screen of a run's page: how good it is, what the prompt added, and what to do next."""

import shlex
from dataclasses import dataclass

from promptopt.runs.formatting import SHARES, counted, score_name, score_text
from promptopt.runs.records import Interval, Manifest, Result
from promptopt.runs.report.comparison import Comparison
from promptopt.runs.summary import Contender, baselines, has_head, points

# The baselines that are another prompt under the same reading. The prompt is judged against the best of them.
OTHER_PROMPTS = ("init", "manual", "empty_tuned", "empty")


@dataclass(frozen=True)
class Finding:
    """A figure, what it is, and a sentence or two about it."""

    figure: str
    unit: str
    text: str


@dataclass(frozen=True)
class Verdict:
    """The answers to the three questions."""

    quality: Finding
    added: Finding
    # Each piece of advice, with its command.
    advice: list[tuple[str, str]]


def verdict(result: Result, manifest: Manifest, reported: Comparison, folder: str) -> Verdict:
    rival, gain = _rival(result, reported.split, reported.names[0])
    advice = _advice(result, manifest, gain, shlex.quote(folder))
    return Verdict(_quality(result, reported), _added(result, reported, rival, gain), advice)


def _quality(result: Result, reported: Comparison) -> Finding:
    name, own = reported.names[0], reported.rows[0]
    score = own.metrics.scores[name]
    text = f"On {counted(reported.examples, f'{reported.split} row')}"
    if own.high > own.low:
        text += f", with a 95% interval from {score_text(name, own.low, score)} to {score_text(name, own.high, score)}"
    text += "." if reported.split == "test" else ". They took part in the choice, so expect less on new rows."
    if majority := (result.baselines.get("majority") or {}).get(reported.split):
        text += f" The commonest training label alone gets {score_text(name, majority.scores[name])}."
    figure = score_text(name, score) + ("%" if name in SHARES else "")
    return Finding(figure, f"{reported.split} {score_name(name)}", text)


def _rival(result: Result, split: str, name: str) -> tuple[Contender | None, Interval | None]:
    """What the learned text is measured against, and its paired gain if the rows gave one."""
    found = {each.key: each for each in baselines(result) if split in each.scores}
    if "plain" in found:
        return found.get("plain_empty"), result.prompt_gain
    others = [found[key] for key in OTHER_PROMPTS if key in found]
    rival = max(others, key=lambda each: each.scores[split].scores[name], default=None)
    return rival, result.gains.get(rival.key) if rival else None


def _added(result: Result, reported: Comparison, rival: Contender | None, gain: Interval | None) -> Finding:
    if not result.steps:
        return Finding("", "", "Nothing was learned, since the run took no steps.")
    if rival is None:
        return Finding("", "", "The search found nothing that beats the prompt that it started from.")
    split, name, is_alone = reported.split, reported.names[0], rival.key == "plain_empty"
    own = ((result.baselines["plain"] if is_alone else None) or result.metrics)[split].scores[name]
    theirs = rival.scores[split].scores[name]
    lead = points(gain or Interval(mean=own - theirs, low=own - theirs, high=own - theirs), name)
    text = f"{'Without the head, it' if is_alone else 'It'} scores {score_text(name, own)}, "
    text += f"against {score_text(name, theirs, own)} for the {rival.name}."
    if gain:
        chance = "may be chance" if gain.low <= 0 <= gain.high else "is more than chance"
        text += f" The difference, {lead}, {chance}."
    return Finding(lead.split()[0], f"points of {score_name(name)}" if name in SHARES else score_name(name), text)


def _advice(result: Result, manifest: Manifest, gain: Interval | None, run: str) -> list[tuple[str, str]]:
    if has_head(result):
        return [
            ("Label the rows that help most, and refit.", f"promptopt suggest {run} FILE"),
            ("Or put it to work.", f"promptopt serve {run}"),
        ]
    advice = [("Take the prompt, with all that it needs.", f"promptopt export {run} --format json")]
    if gain and gain.low > 0:
        return [*advice, ("See whether it carries over to another model.", f"promptopt eval {run} task_lm.name=MODEL")]
    if manifest.labels and not (manifest.settings.data.unlabelled or manifest.settings.prompt.is_instruction):
        return [("A search learns more with unlabelled texts.", "promptopt train ... data.unlabelled=FILE"), *advice]
    if result.stop_reason == "queries":
        return [("Search for longer.", f"promptopt resume {run} budget.queries={2 * result.queries}"), *advice]
    return advice
