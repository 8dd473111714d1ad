import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from promptopt.errors import UserError
from promptopt.report import write_report
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Interval
from tests.runs import made_up

MARKUP = '"><script src=x></script>{{ 7 }}'


class Page(HTMLParser):
    """A report as it is read: its text, its elements, and each table's rows of non-empty cells."""

    def __init__(self, file):
        super().__init__()
        self.text, self.elements, self.tables = "", [], {}
        self.feed(file.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self.rows = self.tables[dict(attrs)["id"]] = []
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.cell_start = len(self.text)

    def handle_endtag(self, tag):
        if tag in ("td", "th") and (cell := " ".join(self.text[self.cell_start :].split())):
            self.rows[-1].append(cell)

    def handle_data(self, data):
        self.text += data

    def curves(self):
        return {attrs["class"]: attrs["points"] for tag, attrs in self.elements if tag == "polyline"}


def report(path, outcome, **parts):
    return Page(write_report(made_up.write_run(path, outcome, **parts)))


def test_each_split_has_its_own_comparison(tmp_path):
    page = report(tmp_path, made_up.result())
    assert page.tables["test"][0][0] == "Test · 1,821 rows · held out"
    assert page.tables["test"][1:] == [
        ['"This movie simply" learned prompt', "83.9", "82.2 to 85.5", "81.9"],
        ['"It was" manual prompt', "82.2", "80.4 to 83.9", "80.2"],
        ["empty prompt", "52.2", "49.9 to 54.5", "50.2"],
        ["majority class", "49.9", "47.6 to 52.2", "47.9"],
    ]
    assert "used to choose the result" in page.tables["dev"][0][0]
    assert [row[:3] for row in page.tables["dev"][1:3] + page.tables["dev"][-1:]] == [
        ['"This movie simply" learned prompt', "87.5", "71.9 to 95.0"],
        ['"It was" manual prompt', "75.0", "57.9 to 86.7"],
        ['"Overall just plain" runner-up', "81.2", "64.7 to 91.1"],
    ]


def test_a_run_without_a_test_split_names_dev(tmp_path):
    page = report(tmp_path, made_up.result(metrics={"dev": made_up.metrics(0.75)}))
    assert list(page.tables) == ["dev"]
    assert "75.0% dev accuracy" in page.text


def test_the_page_gives_the_template_words_settings_and_each_warning_once(tmp_path):
    page = report(tmp_path, made_up.result(warnings=["Rows repeat.", "Weak."]), warnings=["Rows repeat."])
    for expected in ("{text} This movie simply {mask}", "0 → terrible", "learner.lr0.0001", "Weak."):
        assert expected in page.text
    assert page.text.count("Rows repeat.") == 1


def test_curves_are_drawn_against_queries(tmp_path):
    steps = [made_up.step(1, queries=100, reward=0), made_up.step(2, queries=500, best_reward=50)]
    assert report(tmp_path, made_up.result(), steps=steps).curves() == {
        "curve mean": "20.0,100.0 100.0,60.0",
        "curve best": "20.0,70.0 100.0,0.0",
        "curve entropy": "20.0,0.0 100.0,100.0",
    }


def test_the_confusion_matrix_and_the_worst_errors(tmp_path):
    predictions = [
        made_up.prediction("0", "0", 0.99),
        made_up.prediction("0", "1", 0.6, "Mild."),
        made_up.prediction("0", "1", 0.9, "Sarcastic."),
    ]
    page = report(tmp_path, made_up.result(), predictions=predictions)
    assert page.tables["confusion"] == [
        ["true ↓ predicted →", "0 (terrible)", "1 (great)", "recall"],
        ["0 (terrible)", "1", "2", "33.3"],
        ["1 (great)", "0", "0", "-"],
    ]
    assert page.tables["errors"][1:] == [
        ["Sarcastic.", "0 (terrible)", "1 (great)", "90.0"],
        ["Mild.", "0 (terrible)", "1 (great)", "60.0"],
    ]


@pytest.mark.parametrize(
    ("classes", "first_row"),
    [(20, ["class 0 #1", "0", "30", *["0"] * 18, "0.0"]), (200, ["class 0", "class 1", "30"])],
)
def test_many_classes(tmp_path, classes, first_row):
    words = {f"class {number}": [" word"] for number in range(classes)}
    predictions = [made_up.prediction("class 0", "class 1", text="long " * 5000)] * 30
    page = report(tmp_path, made_up.result(), words=words, predictions=predictions)
    assert page.tables["confusion"][1] == first_row
    assert [len(row[0]) for row in page.tables["errors"][1:]] == [400] * 12


@pytest.mark.parametrize(
    ("outcome", "steps", "expected"),
    [
        (made_up.interrupted(), [], ["Best prompt so far This movie simply", "was interrupted"]),
        (None, [made_up.step(1, best_prompt="So far")], ["Best prompt so far So far", "has not finished"]),
        (None, [], ["None yet", "has not finished"]),
    ],
)
def test_a_run_that_did_not_finish(tmp_path, outcome, steps, expected):
    page = report(tmp_path, outcome, steps=steps, predictions=[made_up.prediction("0", "1")])
    assert [text for text in expected if text in page.text] == expected
    assert not page.tables


@pytest.mark.parametrize("name", ["metrics.jsonl", "predictions.jsonl", "prompt.json"])
def test_a_damaged_file_becomes_a_warning(tmp_path, name):
    (made_up.write_run(tmp_path, made_up.result()) / name).write_text("{broken\n")
    page = Page(write_report(tmp_path))
    assert f"{name} is damaged" in page.text and "83.9% test accuracy" in page.text


def test_user_text_stays_text_and_nothing_is_fetched(tmp_path):
    outcome = made_up.result(prompt=MARKUP, manual_prompt=MARKUP, warnings=[MARKUP])
    run = report(
        tmp_path / "<script>",
        outcome,
        words={MARKUP: [MARKUP, MARKUP], "1": [MARKUP]},
        predictions=[made_up.prediction(MARKUP, "1", text=MARKUP)],
    )
    jobs = [({MARKUP: MARKUP}, outcome), ({"a": MARKUP}, MARKUP), ({}, made_up.interrupted(prompt=MARKUP))]
    sweep = Page(write_report(made_up.write_sweep(tmp_path / "sweep", jobs)))
    for page in (run, sweep):
        assert MARKUP in page.text
        assert "script" not in dict(page.elements)
        links = [attrs[name] for _, attrs in page.elements for name in ("src", "href") if name in attrs]
        assert links == ["data:,"]
        assert "url(" not in page.text and "@import" not in page.text


def test_a_sweep_has_its_settings_its_prompts_and_a_csv(tmp_path):
    jobs = [
        ({"task": "sst2", "seed": "0"}, made_up.result(prompt="One", metrics=made_up.scores(0.8, 0.9))),
        ({"task": "sst2", "seed": "1"}, made_up.result(prompt="Two", metrics=made_up.scores(0.84, 0.9))),
        ({"task": "sst2", "seed": "2"}, "Out of memory."),
        ({"task": "mine", "seed": "0"}, made_up.result(metrics={"dev": made_up.metrics(0.9)})),
        ({"task": "trec", "seed": "0"}, None),
    ]
    sweep = made_up.write_sweep(tmp_path / "sweep", jobs)
    output = tmp_path / "new" / "all.html"
    assert write_report(sweep, output) == write_report(sweep, output) == output
    page = Page(output)
    assert page.tables["test"][1:] == [["task=sst2 1 failed", "82.0 ± 2.8", "80.0 ± 2.8", "52.2", "82.2", "2"]]
    assert page.tables["dev"][1:] == [["task=mine", "90.0", "88.0", "50.0", "75.0", "1"]]
    assert page.tables["unscored"][1:] == [["task=trec", "0", "1"]]
    assert page.tables["jobs"][2:4] == [
        ["1 task=sst2 seed=1", '"Two"', "test", "84.0", "82.0", "11,968"],
        ["2 task=sst2 seed=2", "Failed: Out of memory."],
    ]
    assert (tmp_path / "new" / "all.csv").read_text().splitlines()[1].startswith("sst2,test,2,1,0,0.82,")


def test_a_report_replaces_nothing_else(tmp_path):
    made_up.write_sweep(tmp_path, [])
    (tmp_path / "reviews.csv").write_text("text,label\n")
    with pytest.raises(UserError, match="would replace"):
        write_report(tmp_path, tmp_path / "reviews.html")
    with pytest.raises(UserError, match=r"ends in \.html"):
        write_report(tmp_path, tmp_path / "reviews.csv")
    assert (tmp_path / "reviews.csv").read_text() == "text,label\n"
    assert write_report(tmp_path) == tmp_path / "report.html"


def test_a_missing_run_is_refused_and_not_created(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        write_report(tmp_path / "nothing")
    assert not list(tmp_path.iterdir())


def test_reporting_loads_no_heavy_library():
    code = "import sys, promptopt.report, promptopt.runs.trackers; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "hydra", "wandb", "tensorboard"} & set(loaded.split())


def test_a_sweep_shows_learning_curves_and_the_paired_lead_over_random(tmp_path):
    scores = {"sql": (0.80, 0.86), "random": (0.78, 0.82)}
    jobs = [
        ({"learner": name, "seed": str(seed)}, made_up.result(metrics=made_up.scores(own[seed], 0.9)))
        for name, own in scores.items()
        for seed in (0, 1)
    ]
    made_up.write_sweep(tmp_path, jobs)
    for number in range(4):
        for step in (1, 2):
            RunFolder(tmp_path / str(number)).append_step(made_up.step(step, reward=step * (10 - number)))
    page = Page(write_report(tmp_path))
    assert page.tables["leads"][1:] == [["learner=sql", "accuracy", "+3.0 (-9.7 to +15.7)", "2"]]
    assert set(page.curves()) == {"curve line-0", "curve line-1"} and "polygon" in dict(page.elements)
    assert (tmp_path / "report-curves.csv").read_text().splitlines()[2].startswith("sql,256,2,19.0,18.0,20.0,")
    picture = ElementTree.parse(tmp_path / "report-curves.svg")
    assert len(picture.findall(".//{*}polyline")) == 2 and "learner=random" in "".join(picture.getroot().itertext())
    assert "lead_over_random" in (tmp_path / "report.csv").read_text() and write_report(tmp_path)


def test_the_first_screen_answers_three_questions(tmp_path):
    gains = {"manual": Interval(mean=0.017, low=-0.0022, high=0.03882)}
    text = report(tmp_path, made_up.result(gains=gains)).text
    assert "How good is it? It scores 83.9 on 1,821 test rows, with a 95% interval from 82.2 to 85.5." in text
    assert "against 82.2 for the manual prompt. The difference, +1.7 (-0.2 to +3.9), may be chance." in text
    assert "What next? Label your rows. promptopt predict RUN FILE" in text and "more with unlabelled texts" in text


def test_a_classifiers_page_opens_with_what_predict_uses(tmp_path):
    page = report(tmp_path, made_up.result(rows_a_second=12.5), export=made_up.HEAD)
    opening = page.text.partition("The classifier against")[0]
    assert "Combines 2 models Models an/embedder a/judge" in opening
    assert "83.9% test accuracy 12.5 rows a second" in opening and "promptopt predict RUN FILE" in opening
    assert "distilroberta" not in opening and "This movie simply" not in opening


def test_a_chat_runs_page_opens_with_its_ladder(tmp_path):
    page = report(tmp_path, made_up.result(baselines=made_up.LADDER), export=made_up.CHAT)
    assert next(iter(page.tables)) == "test"
    assert [row[:2] for row in page.tables["test"][1:]] == [
        ["your messages", "30.0"],
        ["with examples", "60.0"],
        ["with a bias", "55.0"],
        ["another rung", "70.0"],
        ["with the learned words (saved)", "83.9"],
        ["majority class", "50.0"],
    ]
    assert "against 70.0 without them" in page.text and "promptopt export RUN --format request" in page.text
