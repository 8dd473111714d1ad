"""`promptopt export --format onnx`: the folder is written whole, or not at all."""

import tempfile
from pathlib import Path

from promptopt.errors import UserError
from promptopt.extras import require
from promptopt.runs.folder import RunFolder
from promptopt.runs.storage import writing
from promptopt.tasks import task_of
from promptopt.tasks.base import OnnxRequest
from promptopt.workflows.exports import read_export
from promptopt.workflows.inference import Cache, SavedPredictor
from promptopt.workflows.stored_rows import stored_splits

CHECKED_ROWS = 200


def export_onnx(path: Path, output: Path | None, int8: bool = False) -> Path:
    export, output = read_export(path), output or (path / "onnx" if path.is_dir() else path.with_suffix(""))
    for package in ("onnxscript", "onnxruntime"):
        require(package, "--format onnx", "onnx")
    if (write := task_of(export.task_kind).onnx_writer(export)) is None:
        raise UserError(
            "--format onnx is for one label and one text a row, read from a local model with a head or label words. "
            "Use --format json."
        )
    if int8 and not path.is_dir():
        raise UserError("--int8 is checked on the run's own rows, so it needs the run's folder.")
    if output.exists():
        raise UserError(f"{output} already exists, and export never overwrites anything. Give --output another name.")
    texts, cache = [], None
    if int8:
        folder = RunFolder(path)
        splits, cache = stored_splits(folder), Cache(folder.manifest().settings.cache, writes=False)
        rows = [*splits.test, *splits.unlabelled, *splits.dev, *splits.train][:CHECKED_ROWS]
        texts = sorted((text for row in rows for text in row.fields.values()), key=len)
    saved = SavedPredictor(path, export, "cpu", None, cache)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            (partial := Path(scratch, "onnx")).mkdir()
            write(OnnxRequest(export, saved.predictor, saved.plan, texts), partial)
            partial.rename(output)
    return output
