import pytest

from tests.endpoint.servers import MadeUp, Proxy
from tests.tiny import SHORT_ROWS, write_csv


@pytest.fixture
def instructed(tiny, tmp_path):
    """Overrides for a short instruction run on tiny local models."""
    data = write_csv(tmp_path / "opinions.csv", SHORT_ROWS)
    models = [f"task_lm.name={tiny('long_instruct')}", f"policy_lm.name={tiny('long_instruct')}", "policy_lm.hidden=8"]
    sizes = ["prompt.length=5", "search.prompts=3", "search.examples=4", "budget.steps=3", "task.max_new_tokens=3"]
    return [f"data.train={data}", *models, *sizes, "prompt.style=instruction", "task.words=[terrible,great]"]


@pytest.fixture
def server():
    with Proxy(MadeUp()) as proxy:
        yield proxy


@pytest.fixture
def remote(instructed, server):
    """The same with a task LM that always names a label."""
    return [*instructed, f"task_lm.url={server.url}", "task_lm.name=made-up"]
