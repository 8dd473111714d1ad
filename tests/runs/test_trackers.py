import json
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from promptopt.runs.trackers import Tracker
from promptopt.settings import TrackerSettings
from tests.runs import made_up

KEY = "0123456789abcdef" * 2 + "01234567"


def settings(name):
    return TrackerSettings(name=name, project="trials")


def whole_run(tracker):
    tracker.start({})
    tracker.log_step(made_up.step(1), {})
    tracker.log_step(made_up.step(2), {})
    tracker.finish(made_up.result())
    tracker.finish(None)


def read_events(folder):
    return EventAccumulator(str(folder / "tensorboard")).Reload()


def curve(events, tag):
    return {event.step: event.value for event in events.Scalars(tag)}


def test_none_writes_nothing(tmp_path, caplog):
    whole_run(Tracker(settings("none"), tmp_path, {}))
    assert not list(tmp_path.iterdir()) and not caplog.records


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
@pytest.mark.parametrize("found", [None, ModuleSpec("a_folder_of_logs", None, is_package=True)])
def test_a_missing_extra_is_named(cli, quick, monkeypatch, name, found):
    monkeypatch.setattr("promptopt.errors.find_spec", lambda name: found)
    assert f'pip install ".[{name}]"' in cli("train", *quick, f"tracker={name}", code=2).err


def test_tensorboard_gets_steps_tensors_and_the_result(tmp_path):
    weight = torch.nn.Parameter(torch.tensor([0.0, 1, 2, 3, 4]))
    tracker = Tracker(settings("tensorboard"), tmp_path, {"seed": 7})
    tracker.start({"w": weight})
    weight.data += torch.tensor([0.0, 0, 0, 3, 4])
    tracker.log_step(made_up.step(1), {"w": weight})
    tracker.log_step(made_up.step(2, loss=None), {"w": weight})
    tracker.finish(made_up.result())

    events = read_events(tmp_path)
    assert curve(events, "search/reward") == {1: 10, 2: 20}
    assert curve(events, "search/loss") == {1: 0.5}
    assert curve(events, "tensors/w/update") == {1: 5, 2: 0}
    found = [curve(events, f"tensors/w/{name}")[1] for name in ("mean", "std", "q25", "q50", "q95")]
    assert found == pytest.approx([3.4, 9.44**0.5, 1, 2, 7.6])
    assert curve(events, "test/learned/accuracy") == {70: pytest.approx(0.839)}
    assert curve(events, "test/manual/macro_f1") == {70: pytest.approx(0.802)}
    (shown,) = events.Tensors("best_prompt")
    assert shown.tensor_proto.string_val == [b'    "This movie simply"']
    assert b'"seed": 7' in events.Tensors("config")[0].tensor_proto.string_val[0]
    assert weight.tolist() == [0, 1, 2, 6, 8]


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    killed = Tracker(settings("tensorboard"), tmp_path, {})
    for number in (1, 2, 3, 4):
        killed.log_step(made_up.step(number), {})
    resumed = Tracker(settings("tensorboard"), tmp_path, {})
    resumed.log_step(made_up.step(3, reward=-1), {})
    rewards = read_events(tmp_path).Scalars("search/reward")
    assert [(event.step, event.value) for event in rewards] == [(1, 10), (2, 20), (3, -1)]
    killed.finish(None)
    resumed.finish(None)


def test_a_large_tensor_is_sampled_across_its_columns_without_using_the_seed(tmp_path):
    weight = torch.arange(768.0).repeat(2048, 1)
    state = torch.get_rng_state()
    tracker = Tracker(settings("tensorboard"), tmp_path, {})
    tracker.start({"w": weight})
    tracker.log_step(made_up.step(1), {"w": weight + 0.5})
    tracker.finish(None)
    events = read_events(tmp_path)
    scalars = {tag: curve(events, tag)[1] for tag in events.Tags()["scalars"]}
    assert scalars["tensors/w/q05"] == pytest.approx(0.05 * 768, abs=2)
    assert scalars["tensors/w/q95"] == pytest.approx(0.95 * 768, abs=2)
    assert scalars["tensors/w/update"] == pytest.approx(0.5 * weight.numel() ** 0.5, rel=1e-3)
    assert torch.equal(state, torch.get_rng_state())


def test_a_tracker_that_cannot_open_warns_once(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    whole_run(Tracker(settings("tensorboard"), tmp_path, {}))
    (record,) = caplog.records
    assert "tensorboard tracker failed" in record.message and "FileExistsError" in record.message


@pytest.mark.parametrize(("method", "steps"), [("log", 1), ("finish", 2)])
def test_a_failure_warns_once_without_the_key_and_switches_off(tmp_path, monkeypatch, caplog, method, steps):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    run = wandb.init()
    getattr(run, method).side_effect = run.finish.side_effect = BrokenPipeError(f"sent {KEY}")
    whole_run(Tracker(settings("wandb"), tmp_path, {}))
    (record,) = caplog.records
    assert record.message.endswith("BrokenPipeError: sent [key]")
    assert run.log.call_count == steps and run.finish.called


@pytest.mark.parametrize(("logged_in", "mode"), [(True, "online"), (False, "offline")])
def test_wandb_goes_offline_rather_than_ask_for_a_login(tmp_path, monkeypatch, caplog, logged_in, mode):
    wandb = MagicMock()
    wandb.setup().settings.mode = "online"
    wandb.login.return_value = logged_in
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    whole_run(Tracker(settings("wandb"), tmp_path, {}))
    wandb.login.assert_called_once_with(prompt=False, verify=False)
    assert wandb.init.call_args.kwargs["mode"] == mode
    assert ("wandb sync" in caplog.text) is not logged_in


RUN_AND_RESUME = """
import sys
from pathlib import Path
from promptopt.runs.trackers import Tracker
from promptopt.settings import TrackerSettings
from tests.runs import made_up

for steps, result in [((1, 2), None), ((2, 3), made_up.result())]:
    tracker = Tracker(TrackerSettings(name="wandb", project="trials"), Path(sys.argv[1]), {"seed": 7})
    tracker.start({})
    for number in steps:
        tracker.log_step(made_up.step(number), {})
    tracker.finish(result)
assert "torch" not in sys.modules
"""


def test_wandb_offline_keeps_one_run_across_a_resume(tmp_path):
    home, folder = tmp_path / "home", tmp_path / "run"
    home.mkdir()
    folder.mkdir()
    # A process of its own, because W&B keeps global state and a helper process until exit.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "XDG"))}
    environment |= {"HOME": str(home), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run(
        [sys.executable, "-c", RUN_AND_RESUME, str(folder)],
        env=environment | {"WANDB_API_KEY": KEY},
        cwd=Path(__file__).parents[2],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    records = [record for file in sorted(folder.glob("wandb/offline-*/*.wandb")) for record in read_wandb(file)]
    runs = [record.run for record in records if record.HasField("run")]
    run_id = (folder / "wandb" / "run-id").read_text()
    assert [(run.run_id, run.project) for run in runs] == [(run_id, "trials")] * 2
    assert as_dict(runs[0].config.update)["seed"] == 7
    history = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [(row["step"], row["search/reward"]) for row in history] == [(1, 10), (2, 20), (2, 20), (3, 30)]
    summary = as_dict(item for record in records for item in record.summary.update)
    assert (summary["prompt"], summary["test/learned/accuracy"]) == ("This movie simply", 0.839)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_wandb(file):
    """The file is a LevelDB log: a 7-byte header, then records, each after a checksum, length and type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start = file.read_bytes(), 7
    assert len(content) < 32768, "records would be split between blocks"
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield Record.FromString(content[start + 7 : end])
        start = end
