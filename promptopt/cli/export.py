"""Print the best prompts."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from promptopt.cli import add_folder, count
from promptopt.data.examples import counted
from promptopt.errors import UserError
from promptopt.interrupts import holding
from promptopt.models.chat import CONTINUING, logit_bias
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, is_sweep, read_sweep
from promptopt.runs.formatting import score_name, score_text
from promptopt.runs.loading import portable, top_exports
from promptopt.runs.records import Candidate

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_folder(parser)
    parser.add_argument("--top", type=count, default=1, metavar="K", help="the K best, one a line (up to 20)")
    forms = ["text", "template", "messages", "request", "json", "onnx"]
    parser.add_argument("--format", choices=forms, default="text", help="json has all that is needed to use it")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="for onnx; default: onnx in the run's folder")
    parser.add_argument(
        "--in-scope", action="store_true", help="for json: add the scope check, with embeddings of your labelled rows"
    )
    parser.add_argument("--int8", action="store_true", help="for onnx: smaller weights, if the predictions agree")


def run(arguments: Namespace) -> int:
    if arguments.top > 1 if arguments.format == "onnx" else arguments.output or arguments.int8:
        raise UserError("--output and --int8 are for --format onnx, and --top for the formats that are printed.")
    if arguments.in_scope and arguments.format != "json":
        raise UserError("--in-scope is for --format json.")
    if arguments.format == "onnx":
        with holding():
            from promptopt.workflows.onnx import export_onnx

        print(export_onnx(arguments.path, arguments.output, arguments.int8))
    elif is_sweep(arguments.path):
        _print_sweep(arguments)
    else:
        _print_run(arguments.path, arguments)
    return 0


def _print_sweep(arguments: Namespace) -> None:
    jobs = read_sweep(arguments.path).jobs
    failures = 0
    for job in jobs:
        try:
            _print_run(arguments.path / job.folder, arguments, job.name)
        except UserError as error:
            log.warning("Job %s has no prompt: %s", job.name, job.error or error)
            failures += 1
    if failures == len(jobs):
        raise UserError(f"No job in {arguments.path} has a prompt.")


def _print_run(path: Path, arguments: Namespace, job: str | None = None) -> None:
    folder = RunFolder(path)
    best, *others = top_exports(folder, arguments.top)
    if best.conversation and arguments.top > 1 and arguments.format != "text":
        raise UserError("For a chat model, only the best prompt has a request. Leave out --top or --format.")
    best = portable(path, best, arguments.in_scope)
    if arguments.format == "json":
        others = [] if best.policy else others
    elif best.policy:
        log.warning(
            "%s writes a prompt for each input. These are only its commonest on dev; --format json exports the policy.",
            path,
        )
    elif needs := _needs(best, arguments.format):
        log.warning("This text alone does not give the score of %s, which needs %s.", path, needs)
    ranked = folder.result().candidates if others else []
    for index, export in enumerate((best, *others)):
        print(_line(export, arguments.format, job), flush=True)
        if ranked:
            # Only the prompts go to stdout, so that a program can read one a line.
            log.info("  %s", _scores(ranked[index]))


def _scores(candidate: Candidate) -> str:
    found = [f"reward {candidate.reward:.1f} on {counted(candidate.examples, 'row')}"] if candidate.examples else []
    if dev := candidate.dev:
        found.append(f"dev {score_name(dev.headline)} {score_text(dev.headline, dev.scores[dev.headline])}")
    return ", ".join(found) or "not scored by the search"


def _needs(export: Export, form: str) -> str:
    """Return what a user who pastes the text must do beside letting the model write."""
    if form == "messages" and export.kind in ("masked", "entailment"):
        raise UserError(f"{export.task_lm} takes no messages, as no {export.kind} model does. Use --format json.")
    if export.conversation:
        return "" if form in ("messages", "request") else "its messages. --format request has all that it takes"
    if form == "request":
        raise UserError("--format request is for a run of the chat recipe. Use --format messages or json.")
    needs = {
        "its fitted head": export.head,
        "the probabilities of its label words": export.words and not export.reply,
        "its calibration offsets": export.offsets,
        "the best of several samples": export.generation and export.generation.style and export.generation.samples > 1,
        "the model's chat template": export.chat and form != "messages" and not export.endpoint,
    }
    found = " and ".join(filter(needs.get, needs))
    return found and f"{found}. --format {'messages' if export.reply else 'json'} has all that it takes"


def _line(export: Export, form: str, job: str | None) -> str:
    if form == "json":
        unset = {name for name, field in Export.model_fields.items() if getattr(export, name) is field.default is None}
        content = export.model_dump(exclude=unset)
        return json.dumps(content | ({"job": job} if job else {}), ensure_ascii=False)
    text = export.template if form == "template" else export.prompt
    if form == "request":
        text = json.dumps(_request(export), ensure_ascii=False)
    elif form == "messages" and export.conversation:
        text = json.dumps(export.conversation.plain_messages, ensure_ascii=False)
    elif form == "messages":
        asked = Template.unchecked(export.source_template).before_answer().text(export.prompt)
        text = json.dumps([{"role": "user", "content": asked.removesuffix(" ")}], ensure_ascii=False)
    return (f"{job}\t" if job else "") + text


def _request(export: Export) -> dict[str, Any]:
    """Return the body of a chat completion, and the label that each reply stands for."""
    chat = export.conversation
    assert chat is not None
    body: dict[str, Any] = {"model": export.task_lm, "messages": list(chat.messages), "temperature": 0}
    if written := export.generation:
        body |= {"max_tokens": written.max_new_tokens} | ({"stop": written.stop} if written.stop else {})
        body |= {"temperature": 1, "top_k": written.top_k} if written.top_k > 1 else {}
    else:
        body["max_tokens"] = export.reply.max_new_tokens if export.reply else 1
        body["logit_bias"] = logit_bias({chat.tokens[x]: offset for x, offset in (export.offsets or {}).items()})
    if export.prompt and not written:
        body["messages"].append({"role": "assistant", "content": export.prompt})
        body |= CONTINUING
    # Some servers refuse a bias, even an empty one.
    body |= chat.fields | ({"logit_bias": None} if export.endpoint and not chat.tokens else {})
    # Some servers strip the space before a reply, and llama.cpp repeats the opening words.
    words = [(word, label) for label, own in export.words.items() for word in own]
    labels = {reply: label for word, label in words for reply in (word, word.strip(), export.prompt + word)}
    return {"request": {name: value for name, value in body.items() if value is not None}, "labels": labels}
