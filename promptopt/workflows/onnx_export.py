"""`promptopt export --format onnx`: the folder is written whole, or not at all."""

import tempfile
from pathlib import Path

from promptopt.errors import UserError
from promptopt.extras import require
from promptopt.runs.storage import writing
from promptopt.tasks import task_of
from promptopt.workflows.exports import read_export
from promptopt.workflows.loading import SavedPredictor


def export_onnx(path: Path, output: Path | None) -> Path:
    export, output = read_export(path), output or (path / "onnx" if path.is_dir() else path.with_suffix(""))
    for package in ("onnxscript", "onnxruntime"):
        require(package, "--format onnx", "onnx")
    if (write := task_of(export.task_kind).onnx_writer(export)) is None:
        raise UserError(
            "--format onnx is for one label and one text a row, read from a local model with a head or label words. "
            "Use --format json."
        )
    if output.exists():
        raise UserError(f"{output} already exists, and export never overwrites anything. Give --output another name.")
    saved = SavedPredictor(path, export, "cpu", None)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            (partial := Path(scratch, "onnx")).mkdir()
            write(export, saved.predictor, partial)
            partial.rename(output)
    return output
