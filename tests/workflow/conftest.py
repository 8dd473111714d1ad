import csv
import io

import pytest

from tests.tiny import SHORT_ROWS, write_csv


@pytest.fixture
def models(tiny):
    """Overrides for a short run with a fitted head, without its data."""
    names = [f"task_lm.name={tiny('roberta')}", f"policy_lm.name={tiny('gpt2')}", f"task.embedder={tiny('bert')}"]
    return [*names, "policy_lm.hidden=8", "budget.steps=2", "budget.queries=600"]


@pytest.fixture
def opinions(tmp_path):
    return write_csv(tmp_path / "opinions.csv", SHORT_ROWS)


@pytest.fixture
def table():
    return lambda text: list(csv.DictReader(io.StringIO(text)))
