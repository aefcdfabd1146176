import json
import shlex

import pytest

from evalsvc.api.compare import compare
from evalsvc.api.report import every_run
from evalsvc.api.runs import list_runs
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.report import theme
from evalsvc.report.series import series_charts
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput
from tests.support import random_checkpoint, run_cli

ODD = "<b>'; --$x$ a=b"


@pytest.fixture(scope="module")
def runs(warm, tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("tagged"), []
    for seed, (step, lr) in enumerate([(10, 10), (20, 10), (10, 9), (20, 9)]):
        options = EvaluateOptions(episodes=3, step=step, tags={"lr": lr, "note": ODD * (seed == 0)})
        path = random_checkpoint(folder / f"{seed}.pt", seed=seed)
        made.append(record(prepare(path, options, *warm), options.seeds, warm[0]))
    return made


def test_the_command_of_a_run_stores_its_step_and_tags_again(runs, db):
    words = shlex.split(runs[0].command)[1:]
    assert run_cli(*words, "--workers", 1, "--db", db).exit_code == 0
    query = "SELECT key, value, train_steps FROM tags NATURAL JOIN run_checkpoints ORDER BY 1"
    rows = json.loads(run_cli("sql", query, "--json", "--db", db).stdout)
    assert [tuple(row.values()) for row in rows] == [("lr", "10", 10), ("note", ODD, 10)]


def test_lists_filter_and_group_by_tag(runs, warm):
    def numbers(**filters):
        ids = [run.run_id for run in runs]
        return [ids.index(row.run_id) for row in list_runs(warm[0].db, **filters)]

    assert numbers(tags={"lr": 10}) == [1, 0]
    assert numbers(tags=["lr=10", f"note={ODD}"]) == [0]
    assert numbers(tags={"lr": 1}) == numbers(tags={"other": 10}) == []
    assert numbers(by="lr") == [3, 2, 1, 0]  # as numbers: 9 comes before 10
    assert numbers(by="note") == [3, 2, 1, 0]
    table = run_cli("runs", "list", "--by", "lr", "--tag", "lr=9", "--db", warm[0].db).stdout
    assert [line.split()[0] for line in table.splitlines()] == ["lr", "--", "9", "9"]


def test_reports_and_comparisons_filter_and_group_by_tag(runs, warm, tmp_path):
    db = warm[0].db
    assert every_run(db, {"lr": 9}) == [run.run_id for run in runs[2:]]
    with theme.themed():
        [figure] = series_charts(runs, ["lr"])
    assert [text.get_text() for text in figure.legends[0].texts] == ["lr=10", "lr=9"]
    found = compare([run.run_id for run in runs], by="lr", db=db, workers=1)
    assert [(group.name, len(group.scores)) for group in found.groups] == [("10", 2), ("9", 2)]
    page = tmp_path / "report.html"
    assert run_cli("report", "--tag", f"note={ODD}", "-o", page, "--db", db).exit_code == 0
    assert "&lt;b&gt;" in page.read_text() and runs[1].run_id not in page.read_text()
    for wrong in (["--tag", "lr=1"], ["--all", "--by", "rate"]):
        assert "No run here has" in run_cli("report", *wrong, "-o", page, "--db", db).stderr


@pytest.mark.parametrize(
    "tags", [["lr"], ["=1"], ["a=1", "a=2"], {"a=b": 1}, {"a": "x" * 1001}, {"a": "\udc80"}, 5]
)
def test_bad_tags_are_refused(tags):
    with pytest.raises(BadInput, match="tag"):
        EvaluateOptions.checked({"tags": tags}, "Options")
