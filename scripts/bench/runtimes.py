"""A default reader in promptopt, in torch's dynamic quantisation and in ONNX Runtime. This uses private modules."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic

from promptopt.data.examples import Example
from promptopt.heads.graph import reader_graph
from promptopt.heads.head import open_reader_lm
from promptopt.heads.models import DEFAULT_EMBEDDER, DEFAULT_READERS
from promptopt.heads.names import HYPOTHESIS, Names
from promptopt.heads.readers import EmbeddingReader, Reader, reader_of
from promptopt.models.embedder import Embedder
from promptopt.models.store import Store
from promptopt.onednn import has_vnni
from promptopt.prompts.prompt import Prompt, Template

TIMED_ROWS = 96
# The other runtimes get batches of this many rows, sorted by their number of tokens.
BATCH_ROWS = 16
NAMES = Names({label: [f" {label}"] for label in ("anger", "joy", "optimism", "sadness")}, {})
Read = Callable[[list[str]], np.ndarray]


def opened(name: str, precision: Any) -> Reader:
    """The entailment model judges one label."""
    if name == "mpnet":
        reader: Any = EmbeddingReader(Embedder(DEFAULT_EMBEDDER, None, "cpu", Store(None)), ("text",))
    else:
        lm = open_reader_lm(DEFAULT_READERS[name == "deberta"], None, "cpu", Store(None), None)
        prompt = Prompt(HYPOTHESIS if lm.can.entails else NAMES.question(), Template.parse("{text} {prompt} {mask}"))
        reader = reader_of(lm, prompt, NAMES, None).parts()[0]
    reader.model.precision = precision
    return reader


def in_promptopt(reader: Reader, texts: list[str]) -> np.ndarray:
    return reader.features([Example({"text": text}, "") for text in texts])


def in_batches(tokenizer: Any, forward: Callable[..., Any], texts: list[str]) -> np.ndarray:
    order = np.argsort([len(tokenizer.encode(text)) for text in texts])
    found = []
    for start in range(0, len(texts), BATCH_ROWS):
        batch = tokenizer.encode_batch([texts[index] for index in order[start : start + BATCH_ROWS]])
        found.append(forward(np.array([x.ids for x in batch]), np.array([x.attention_mask for x in batch])))
    return np.vstack(found)[np.argsort(order)]


def in_onnx(file: Path) -> Callable[..., Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda ids, mask: session.run(None, {"ids": ids, "mask": mask})[0]


def ways_to_run(name: str, folder: Path) -> Iterator[tuple[str, Read]]:
    """The first is the exact one."""
    for precision in ("fp32", "int8"):
        yield precision, partial(in_promptopt, opened(name, precision))
    graph = reader_graph(opened(name, "fp32")).eval()
    batched = partial(partial, in_batches, graph.tokenizer)
    mask = (torch.arange(11) < torch.tensor([[11], [9], [7]])).long()
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    options = {"input_names": ["ids", "mask"], "dynamic_shapes": shapes, "verbose": False}
    torch.onnx.export(graph, (100 * mask, mask), folder / "fp32.onnx", **options)
    yield "onnx_fp32", batched(in_onnx(folder / "fp32.onnx"))
    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": not has_vnni()}
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx", **options)
    yield "onnx_int8", batched(in_onnx(folder / "int8.onnx"))
    torch.ao.quantization.quantize_dynamic(graph, {torch.nn.Linear}, inplace=True)
    yield "torch_int8", batched(lambda *given: graph(*map(torch.tensor, given)).numpy())


def error(found: np.ndarray, exact: np.ndarray) -> float:
    """In per cent of the features' spread."""
    return float(100 * np.linalg.norm(found - exact) / np.linalg.norm(exact - exact.mean(0)))
