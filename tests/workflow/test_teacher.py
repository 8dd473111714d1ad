import json
from pathlib import Path

import pytest

import promptopt
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.runs.folder import RunFolder
from promptopt.workflows.splits import stored_splits
from tests.tiny import MARKED, write_csv

TEACHER, STUDENT = RunFolder(Path("teacher")), RunFolder(Path("student"))


@pytest.fixture
def taught(cli, models):
    write_csv(Path("texts.csv"), [row[:1] for row in MARKED[:200]], ["text"])
    cli("train", *models, "budget.steps=0", f"data.train={write_csv(Path('rows.csv'), MARKED[:50])}", "run.dir=teacher")
    return [*models, "data.teacher=teacher", "data.unlabelled=texts.csv", "run.dir=student"]


def test_a_student_imitates_its_teacher_and_is_reported_beside_it(cli, taught):
    finished = cli("train", *taught, "task.effort=fast", "budget.steps=0")
    result, pool = STUDENT.result(), PseudoLabels.load(STUDENT.pool_file)
    tested = {row.fields["text"] for row in STUDENT.predictions()}
    assert pool.from_teacher and len(pool.rows) > 100 and not tested & {row.fields["text"] for row in pool.rows}
    assert result.baselines["teacher"]["test"] == TEACHER.result().metrics["test"]
    pairs = list(zip(STUDENT.predictions(), TEACHER.predictions(), strict=True))
    assert result.student.agreement == pytest.approx(sum(a.prediction == b.prediction for a, b in pairs) / len(pairs))
    assert "rows a second" in finished.out and STUDENT.export().head.unlabelled_rows == len(pool.rows)
    TEACHER.path.rename("gone")
    assert promptopt.load("student").predict(["so great"])
    assert json.loads(cli("eval", "student", "--json").out)["metrics"] == result.metrics["test"].scores


@pytest.mark.parametrize(
    "more",
    [
        ["task.calibrate=true", "task.verbalizer=words"],
        ["prompt.style=instruction", "prompt.length=3", "search.prompts=2"],
    ],
)
def test_a_teacher_teaches_a_prompt(cli, taught, tiny, more):
    long = [f"{key}.name={tiny('long_instruct')}" for key in ("task_lm", "policy_lm")] if more[2:] else []
    cli("train", *taught, *more, *long)
    assert (
        STUDENT.export().head is None
        and STUDENT.result().steps == 2
        and PseudoLabels.load(STUDENT.pool_file).from_teacher
    )


def test_other_labels_and_too_few_texts_are_refused(cli, taught):
    other = write_csv(Path("other.csv"), [(text, label[:3]) for text, label in MARKED[:30]])
    assert "same labels" in cli("train", *taught, f"data.train={other}", code=2).err
    write_csv(Path("texts.csv"), [row[:1] for row in MARKED[100:103]], ["text"])
    assert "too few to help" in cli("train", *taught, code=2).err and not STUDENT.path.exists()


def test_a_student_finishes_after_its_teacher_has_moved(cli, taught, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PseudoLabels, "save", interrupt)
        cli("train", *taught, "task.effort=fast", "budget.steps=0", code=130)
    scores = TEACHER.result().metrics["test"]
    TEACHER.path.rename("gone")
    cli("resume", "student")
    assert STUDENT.result().baselines["teacher"]["test"] == scores and PseudoLabels.load(STUDENT.pool_file).from_teacher


def test_copies_of_what_the_teacher_learned_do_not_test_its_student(cli, taught):
    copies = [(row.fields["text"] + " Thanks.", row.label) for row in stored_splits(TEACHER).train]
    write_csv(Path("test.csv"), copies)
    assert "Every test row is a copy" in cli("train", *taught, "data.test=test.csv", code=2).err
    write_csv(Path("test.csv"), [*copies, *((text + " Thanks.", label) for text, label in MARKED[100:110])])
    cli("train", *taught, "data.test=test.csv", "task.effort=fast", "budget.steps=0")
    assert STUDENT.result().metrics["test"].examples == 10 and STUDENT.export().head.labelled_rows == 50
    assert not {text for text, _ in MARKED[100:110]} & {row.fields["text"] for row in stored_splits(STUDENT).unlabelled}
