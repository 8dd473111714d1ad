"""Checks on an export that has labels, since users may edit it."""

from pathlib import Path

from promptopt.errors import UserError
from promptopt.prompts.template import Template
from promptopt.runs.export import Export


def check_head(export: Export, path: Path) -> None:
    Template.parse(export.source_template)
    if len(export.labels) < 2:
        raise UserError(f"{path} needs two `labels` or more.")
    if head := export.head:
        if (head.labels, head.template) != (export.labels, export.template):
            raise UserError(
                f"In {path}, `head` was fitted for another prompt or other `labels`. "
                "Undo the edit, or remove `head` to use the label words alone."
            )
        for matrix in (head.weights, (head.embedder or head).weights, head.ngram_weights or head.weights):
            if not len(matrix) == len(head.bias) == len(export.labels) or len(set(map(len, matrix))) > 1:
                raise UserError(f"In {path}, `head` needs a bias and a row of weights for each of the `labels`.")
