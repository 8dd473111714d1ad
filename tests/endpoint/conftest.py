import pytest

from tests.endpoint.servers import MadeUp, Proxy


@pytest.fixture(autouse=True)
def no_keys_or_waits(monkeypatch):
    for name in ("PROMPTOPT_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("promptopt.models.endpoint.client.FIRST_WAIT", 0.001)


@pytest.fixture
def server():
    with Proxy(MadeUp()) as proxy:
        yield proxy


@pytest.fixture
def remote(quick, server):
    """Overrides for a short run against the made-up server."""
    endpoint = ["task_lm=endpoint", f"task_lm.url={server.url}", "task_lm.name=made-up", "prompt.style=words"]
    return [*quick, *endpoint, "budget.queries=100", "search.prompts=2", "data.max_test=6"]
