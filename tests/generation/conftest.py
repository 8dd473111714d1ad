import pytest

from tests.tiny import SHORT_ROWS, write_csv


@pytest.fixture(scope="session")
def small(tiny):
    """Overrides for tiny models and a short search."""
    models = [f"task_lm.name={tiny('gpt2')}", f"policy_lm.name={tiny('gpt2')}", "policy_lm.hidden=16"]
    return [*models, "budget.queries=100", "search.prompts=4", "search.examples=2", "device=cpu"]


@pytest.fixture(scope="session")
def style(tiny, small, tmp_path_factory):
    data = write_csv(tmp_path_factory.mktemp("data") / "styles.csv", SHORT_ROWS)
    judges = [f"task.content_model={tiny('roberta')}", f"task.perplexity_model={tiny('gpt2')}"]
    task = ["task=style", f"data.train={data}", "task.target=positive", "task.samples=3", "task.max_new_tokens=4"]
    return [*task, *judges, *small]


@pytest.fixture(scope="session")
def generate(small, tmp_path_factory):
    rows = [(text, " ".join(text.split()[:2])) for text, _ in SHORT_ROWS[:30]]
    data = write_csv(tmp_path_factory.mktemp("data") / "questions.csv", rows, ("question", "answer"))
    return ["task=generate", f"data.train={data}", "task.metric=chrf", "task.max_new_tokens=4", *small]
