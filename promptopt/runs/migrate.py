"""Reading what earlier releases stored. No other module knows an old format.

Releases 185ff66, e2b27d9 and 0b08945 all wrote format 1. Files are upgraded in memory, and stay as they are on disk.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 2
Json = dict[str, Any]


def upgraded(kind: str, content: Json, path: Path) -> Json:
    """Return a JSON file's content in today's format. `kind` is the name of its record."""
    if content["format"] != 1:
        return content
    if kind == "Manifest":
        content = content | {"settings": _settings(content["settings"])}
    elif kind == "Export":
        content = _export(content, path)
    elif kind == "Result":
        content = _result(content, path)
    return content | {"format": FORMAT}


def upgraded_checkpoint(version: int, state: str, tensors: Json, path: Path) -> tuple[str, Json]:
    """Return a checkpoint's state and tensors in today's format."""
    if version != 1:
        return state, tensors
    content = json.loads(state)
    task = _beside(path.parent.parent / "run.json").get("settings", {}).get("task", {})
    words = content["setup"]["words"]
    if task.get("verbalizer") == "fitted" and words and tensors["scorer.scores"].shape[1] != len(words):
        # Release e2b27d9 rewarded a head's steps by the task LM's states, so only the policy and the counts go on.
        step = content["history"]["step"]
        content["history"] = {"step": step, "best_trend_step": step}
        content["scored_prompts"] = []
        content["setup"]["words"] = {}
    content["choices"] = content.pop("setup")
    return json.dumps(content), {_tensor_name(name): tensor for name, tensor in tensors.items()}


def _tensor_name(name: str) -> str:
    return "replies." + name.removeprefix("scorer.") if name.startswith("scorer.") else name


def _settings(old: Json) -> Json:
    learner = dict(old["learner"])
    # In format 1, `fitted_q` was `sql` with a critic, and took ten times the stored learning rate.
    if learner.pop("critic", False) and learner["name"] == "sql":
        learner |= {"name": "fitted_q", "lr": 10 * learner["lr"]}
    return old | {"learner": learner}


def _export(old: Json, path: Path) -> Json:
    new = dict(old)
    new["task"] = old.get("task") or (old.get("generation") or {}).get("task", "classify")
    # The search for an opening thought came with fingerprints.
    new["skips_thought"] = bool(old.get("fingerprint"))
    if not old.get("unfinished") and _was_interrupted(path):
        new["unfinished"] = "the steps"
    if old.get("head"):
        # The label words beside a head were a second classifier. `_result` keeps them.
        new |= {"head": _head(old["head"], old), "words": {}, "offsets": None}
        new["room_for"] = [word for own in old["words"].values() for word in own]
    return new


def _was_interrupted(export: Path) -> bool:
    if export.name != "prompt.json" or export.with_name("previous-result.json").exists():
        return False
    return _beside(export.with_name("result.json")).get("stop_reason") == "interrupted"


def _head(old: Json, export: Json) -> Json:
    """Keep the head that was scored. Beside `full`, the other weights were only an imitation of it."""
    if full := old.get("full"):
        readers = [each | {"applies": "layers", "prompt": None} if _embeds(each) else each for each in full["readers"]]
        scored = full | {"readers": readers}
    else:
        readers = _first_readers(old, export)
        scored = {"readers": readers, "kinds": [each["kind"] for each in readers], "bias": old["bias"]}
    parts = old.get("parts") or (["ngram_weights"] if export.get("thresholds") else [])
    if "embedding" in old.get("held_out_accuracy", {}) and "embedder" not in old:
        parts = [*parts, "embedder"]
    # A part that an edit has removed is still listed, so that the export is refused.
    scored["kinds"] = scored["kinds"] + [part for part in parts if not old.get(part)]
    return old | scored


def _embeds(reader: Json) -> bool:
    return bool(reader["kind"] == "embedding")


def _first_readers(head: Json, export: Json) -> list[Json]:
    """List the readers of a head that had a field for each."""
    readers = []
    if embedder := head.get("embedder"):
        readers.append(embedder | {"kind": "embedding", "applies": "mean", "prompt": ""})
    if any(map(any, head["weights"])) or not readers:
        asked = {key: export[key] for key in ("prompt", "source_template", "max_length")}
        readers.append(asked | {"kind": "state", "weights": head["weights"]})
    if weights := head.get("ngram_weights"):
        readers.append({"kind": "ngrams", "weights": weights})
    return readers


def _result(old: Json, path: Path) -> Json:
    """Give the candidates of a head their label words, which its export held."""
    export = _beside(path.with_name(path.name.replace("result", "prompt")))
    if export.get("format") != 1 or not export.get("head"):
        return old
    best, *others = old["candidates"]
    candidates = [best | {"words": export["words"], "offsets": export.get("offsets")}]
    candidates += [each | {"words": each.get("words") or export["words"]} for each in others]
    return old | {"candidates": candidates}


def _beside(path: Path) -> Json:
    """Read another file of the run. One that is missing or damaged counts as empty."""
    with suppress(OSError, TypeError, ValueError):
        return dict(json.loads(path.read_bytes()))
    return {}
