import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.tiny import ROOT


def test_the_wheel_works_from_another_folder(quick):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory="dist", versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    # No data is named, so this needs the packaged configs, sample and report templates.
    script = f"""
from promptopt.cli import main as cli
from promptopt import config
print(config.CONFIGS)
assert cli.main(["train", *{quick[1:]}, "budget.queries=300", "run.dir=run"]) == cli.main(["report", "run"]) == 0
"""
    environment = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(Path("site/promptopt/configs").absolute()))
    assert "test (296 rows)" in done.stdout
