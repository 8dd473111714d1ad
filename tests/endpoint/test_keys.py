"""Where a user's keys go, and where they do not."""

import json
from pathlib import Path

import pytest

import promptopt
from promptopt.config.compose import compose
from tests.endpoint.servers import MadeUp, Proxy
from tests.tiny import SHORT_ROWS, write_csv

KEY = "the-users-own-key"
SECRET = "9f8e7d6c5b4a39281706"


def stored():
    return "".join(path.read_text(errors="replace") for path in Path().rglob("*") if path.is_file())


def point(run, old, new):
    for name in ("prompt.json", "run.json"):
        Path(run, name).write_text(Path(run, name).read_text().replace(old, new))


@pytest.mark.parametrize("variable", ["PROMPTOPT_API_KEY", "OPENAI_API_KEY"])
def test_a_key_goes_only_to_an_address_that_the_user_has_named(cli, remote, server, monkeypatch, variable):
    monkeypatch.setenv(variable, KEY)
    cli("train", *remote, "budget.steps=0", "run.dir=run")
    rows = write_csv(Path("rows.csv"), SHORT_ROWS[:2])
    # A later process knows only what is on disk.
    monkeypatch.setattr("promptopt.models.keys._approvals", set())
    cli("predict", "run/prompt.json", rows)
    assert server.keys == {f"Bearer {KEY}"} and KEY not in stored()
    with Proxy(MadeUp()) as other:
        point("run", server.url, other.url)
        cli("predict", "run", rows)
        cli("eval", "run", "task_lm.concurrency=1")
        cli("resume", "run", "budget.steps=1")
        promptopt.load("run/prompt.json").predict(["Fine"])
        other.fault = lambda number: 401
        assert f"task_lm.url={other.url}" in cli("predict", "run", rows, code=2).err
        assert other.keys == {"Bearer none"}
        other.fault = {}.get
        promptopt.load("run", url=other.url).predict(["Fine"])
        assert f"Bearer {KEY}" in other.keys
        monkeypatch.setenv(variable, "a-key-for-another-server")
        cli("predict", "run", rows)
        assert other.keys == {"Bearer none", f"Bearer {KEY}"}


def test_an_address_may_be_named_in_a_file_or_a_variable(cli, remote, server, monkeypatch):
    monkeypatch.setenv("PROMPTOPT_API_KEY", KEY)
    monkeypatch.setenv("ADDRESS", server.url)
    Path("own.yaml").write_text("task_lm:\n  url: ${oc.env:ADDRESS}")
    cli("eval", *(each for each in remote if ".url" not in each), "--config", "own.yaml")
    assert server.keys == {f"Bearer {KEY}"}


@pytest.mark.parametrize("secret", [SECRET, "sk-abc", "1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed", "key/hunter2", KEY])
@pytest.mark.parametrize("setting", ["task_lm.url={url}", "proposer.url={url}", "-m task_lm.url={url},{url}2"])
def test_a_key_in_a_path_is_refused_without_being_shown(cli, remote, server, monkeypatch, secret, setting):
    monkeypatch.setenv("PROMPTOPT_API_KEY", KEY)
    given = setting.format(url=server.url.replace("/v1", f"/{secret}/v1")).split()
    finished = cli("train", *given[:-1], *remote, given[-1], code=2)
    assert "URL_SECRET" in finished.err and secret not in finished.err + finished.out + stored()


@pytest.mark.parametrize(
    "path", ["v1beta/openai/", "openai/deployments/gpt-4o-mini-2024-07-18", "models/Mixtral-8x7B-Instruct-v0.1/v1"]
)
def test_an_ordinary_path_is_no_key(path):
    url = f"http://127.0.0.1:1/{path}"
    assert compose({"task_lm.url": url, "task_lm.name": "any"}).task_lm.url == url


def test_the_secret_part_of_a_path_comes_from_a_variable(cli, remote, server, monkeypatch, caplog):
    caplog.set_level("INFO")
    url = server.url.replace("/v1", "/{secret}/v1")
    server.upstream = lambda path, body: MadeUp()(path, body) if path.startswith(f"/{SECRET}/v1/") else (404, {})
    assert "PROMPTOPT_URL_SECRET" in cli("train", *remote, f"task_lm.url={url}", code=2).err
    monkeypatch.setenv("PROMPTOPT_URL_SECRET", SECRET)
    trained = cli("train", *remote, f"task_lm.url={url}", "budget.steps=0", "run.dir=run")
    assert json.loads(Path("run/prompt.json").read_text())["endpoint"]["url"] == url
    assert promptopt.load("run").predict(["Fine"])[0] in ("negative", "positive")
    server.upstream = lambda path, body: (404, {"error": {"message": f"No route {path}"}})
    refused = cli("eval", "run", code=2)
    assert "No route" in refused.err and SECRET not in trained.err + trained.out + refused.err + caplog.text + stored()
    with Proxy(MadeUp()) as other:
        point("run", url, other.url + "/{secret}")
        assert "name it once" in cli("eval", "run", code=2).err and not other.arrivals
