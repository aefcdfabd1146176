"""Limits, SQL rules, settings and outputs."""

import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import yaml
from markdown_it import MarkdownIt

from evalsvc import BadInput, gate
from evalsvc.gating.info_rule import check_info
from evalsvc.gating.limits import check_limits
from evalsvc.gating.sql_rules import check_sql
from evalsvc.report.junit import junit_xml
from evalsvc.report.markdown import markdown_summary
from evalsvc.spec.gate import Margin, gate_options
from evalsvc.store.store import Store
from evalsvc.testing import assert_gate
from tests.gating.agents import GOOD, changed, divide_again, swap_actions
from tests.support import ROOT, random_weights, run_cli, save_checkpoint, small_network

QUICK = {"episodes": 3, "workers": 1}
MARKUP = "<img src=x> | [a](b) *c* \x01"


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    db = tmp_path_factory.mktemp("gated") / "evalsvc.duckdb"
    limits = {"max_error": 1e-3, "max_latency_ms": 1e6, "max_ram_mb": 1, "max_vram_mb": 1}
    verdict = gate(GOOD, sql={MARKUP: "SELECT true"}, device="cpu", db=db, **limits, **QUICK)
    return verdict, Store(db)


def test_each_limit_has_its_own_outcome_and_one_failure_fails_the_gate(gated):
    outcomes = {rule.rule: rule.outcome for rule in gated[0].rules}
    assert outcomes == {
        "max-error": "pass",
        "max-latency": "pass",
        "max-ram": "fail",
        "max-vram": "undecided",
        MARKUP: "pass",
    }
    assert gated[0].outcome == "fail"


def test_a_memory_limit_is_not_met_by_reusing_episodes(gated):
    verdict = gate(GOOD, max_ram_mb=1e6, device="cpu", db=gated[1].db, **QUICK)
    assert gated[1].run(verdict.run_id).runtime.episodes_reused == 0


@pytest.mark.parametrize(
    ("gap", "outcome"),
    [
        ({"mean": 1, "ci_low": 0, "ci_high": 2}, "pass"),
        ({"mean": 1, "ci_low": 0, "ci_high": 2, "episodes_left_out": 1}, "pass"),
        ({"mean": 1, "ci_low": 0, "ci_high": 2, "episodes_left_out": 2}, "undecided"),
        ({"mean": 2, "ci_low": 1, "ci_high": 3}, "undecided"),
        ({"mean": 4, "ci_low": 3, "ci_high": 5}, "fail"),
        ({"mean": 1, "ci_low": None, "ci_high": None}, "undecided"),
        ({"mean": None, "null_reason": "No gamma."}, "undecided"),
    ],
)
def test_the_gap_is_judged_by_its_interval(gated, gap, outcome):
    run = gated[1].run(gated[0].run_id)
    run = run.model_copy(update={"gap": run.gap.model_copy(update=gap)})
    [rule] = check_limits(run, run.parity, gate_options(None, {"max_gap": 2.5}))
    assert rule.outcome == outcome
    assert (" of 3 episodes" in rule.reason) == ("episodes_left_out" in gap)


@pytest.mark.parametrize(
    ("query", "outcome"),
    [
        ("SELECT score = 500 FROM episodes WHERE run_id = $run_id", "pass"),
        ("SELECT episode < 2 FROM episodes WHERE run_id = $run_id", "fail"),
        ("SELECT true FROM runs WHERE run_id = $baseline_run_id AND false", "fail"),
        ("SELECT NULL > 1", "fail"),
    ],
)
def test_a_sql_rule_needs_rows_that_are_all_true(gated, query, outcome):
    verdict, store = gated[:2]
    assert (
        next(check_sql(store, {"mine": query}, verdict.run_id, verdict.candidate)).outcome
        == outcome
    )


@pytest.mark.parametrize("query", ["SELECT 1", "DELETE FROM records", "SELECT nothing FROM runs"])
def test_a_query_that_is_no_rule_is_bad_input(gated, query):
    with pytest.raises(BadInput, match="In the rule mine"):
        next(check_sql(gated[1], {"mine": query}, gated[0].run_id, None))


@pytest.mark.parametrize(("baseline", "cause"), [(None, "needs a baseline"), ("ab", "is not in")])
def test_a_rule_cannot_hold_for_lack_of_the_baselines_rows(gated, baseline, cause):
    query = "SELECT count(*) = 0 FROM episodes WHERE run_id = $baseline_run_id"
    rival = baseline and gated[0].candidate.model_copy(update={"run_id": baseline})
    with pytest.raises(BadInput, match=cause):
        next(check_sql(gated[1], {"mine": query}, gated[0].run_id, rival))


@pytest.mark.parametrize("stated", ['sql = ["SELECT false"]', '[sql]\nmine = "SELECT false"'])
def test_a_sql_flag_drops_no_rule_of_the_config(stated, tmp_path):
    (tmp_path / "gate.toml").write_text(stated)
    options = gate_options(tmp_path / "gate.toml", {"sql": ("SELECT true",)})
    assert list(options.sql.values()) == ["SELECT false", "SELECT true"]


@pytest.mark.parametrize("fault", [swap_actions, divide_again])
def test_a_faulty_conversion_is_caught_against_its_reference(fault, db, tmp_path):
    broken = changed(tmp_path / "broken.pt", fault)
    verdict = gate(broken, reference=GOOD, max_error=1e-3, min_agreement=0.99, db=db, **QUICK)
    assert [rule.outcome for rule in verdict.rules] == ["fail", "fail"]


def test_pixels_divided_by_255_twice_are_caught(db, tmp_path):
    right = random_weights(small_network("ALE/Pong-v5"))
    twice = right.network.observation.model_copy(update={"divisor": (255.0 * 255,)})
    wrong = replace(right, network=right.network.model_copy(update={"observation": twice}))
    original, broken = (
        save_checkpoint(tmp_path / f"{number}.pt", weights, "ALE/Pong-v5", max_steps=20)
        for number, weights in enumerate((right, wrong))
    )
    rules = {"reference": original, "max_error": 1e-3, "episodes": 1, "db": db}
    assert [gate(file, **rules).outcome for file in (original, broken)] == ["pass", "fail"]


def test_the_assertion_gives_the_reasons_for_a_lossy_precision(db):
    with pytest.raises(AssertionError, match=r"FAIL max-error: .* computed in int8"):
        assert_gate(GOOD, precision="int8", max_error=1e-3, device="cpu", db=db, **QUICK)


def test_a_lower_precision_is_set_against_the_same_checkpoint_in_fp32(db):
    verdict = assert_gate(GOOD, precision="fp16", max_drop="40%", db=db, workers=1)
    assert (verdict.candidate.precision, verdict.baseline.precision) == ("fp16", "fp32")
    assert verdict.candidate.size_bytes < 0.6 * verdict.baseline.size_bytes


def test_junit_counts_the_rules_and_keeps_text_as_text(gated):
    suite = ElementTree.fromstring(junit_xml(gated[0]).encode()).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "1", "1"]
    assert suite.find("testcase[@name='max-ram']/failure").get("message").startswith("Peak RAM")
    assert suite.findall("testcase")[-1].get("name").startswith(MARKUP[:-1])


def test_markdown_keeps_text_as_text(gated):
    page = MarkdownIt().enable("table").render(markdown_summary(gated[0]))
    assert "<td>&lt;img src=x&gt; | [a](b) *c*" in page


def test_the_command_writes_both_files_when_it_fails(gated, tmp_path):
    (tmp_path / "summary.md").write_text("An earlier step.\n")
    (tmp_path / "gate.toml").write_text(f"max_error = 0\ndb = '{gated[1].db}'\nepisodes = 3\n")
    files = ("--junit", tmp_path / "new" / "junit.xml", "--markdown", tmp_path / "summary.md")
    result = run_cli("gate", GOOD, "--config", tmp_path / "gate.toml", "--workers", 1, *files)
    assert result.exit_code == 1
    assert gated[1].run("latest").run_id in result.stdout
    assert ElementTree.parse(files[1]).getroot().get("failures") == "1"
    assert files[3].read_text(encoding="utf-8").startswith("An earlier step.\n### The gate failed")


@pytest.mark.parametrize("key", ["model", "env-factory"])
def test_a_config_cannot_name_code(key, db, tmp_path):
    (tmp_path / "gate.toml").write_text(f'min_score = 1\n{key} = "os:getcwd"')
    result = run_cli("gate", GOOD, "--config", tmp_path / "gate.toml", "--db", db)
    assert (result.exit_code, f"Give --{key} instead" in result.stderr) == (2, True)


def test_a_config_is_read_as_people_save_it_and_flags_win(tmp_path):
    config = tmp_path / "gate.toml"
    text = '\ufeffMin-Score = 1\r\nmax-drop = " 15 % "\r\nbaseline = "old.pt"\r\nprotocol = "sb3"'
    config.write_bytes(text.encode())
    options = gate_options(config, {"min_score": 0, "seed": None})
    assert (options.min_score, options.max_drop, options.budget) == (0, Margin(share=0.15), 500)
    assert (options.baseline, options.protocol) == (str(tmp_path / "old.pt"), "sb3")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "there is no rule"),
        (["--baseline", GOOD], "needs --max-drop"),
        (["--max-drop", "5"], "needs --baseline"),
        (["--baseline", GOOD, "--max-drop", "-5"], "at least zero"),
        (["--baseline", GOOD, "--max-drop", "1,5"], "such as 2.5"),
        (["--baseline", "gone.pt", "--max-drop", "5"], "gone.pt"),
        (["--baseline", "latest", "--max-drop", "5"], "evalsvc.duckdb"),
        (["--max-ram-mb", "1", "--cluster", "unused"], "on this machine only"),
        (["--min-score", "nan"], "finite"),
        (["--min-agreement", "99"], "min_agreement"),
        (["--min-score", "1", "--score-range", "9", "1"], "lowest score"),
        (["--min-score", "1", "--junit", ROOT], "is a folder"),
        (["--min-score", "1", "--markdown", GOOD / "summary.md"], "leads through a file"),
    ],
)
def test_bad_rules_exit_2_with_the_cause(flags, message, db):
    result = run_cli("gate", GOOD, *flags, "--db", db, "--workers", 1)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not db.exists()


def test_the_github_example_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not installed")
    subprocess.run(["actionlint", ROOT / "examples" / "github-actions.yml"], check=True)


def test_the_ci_examples_use_real_flags():
    github, gitlab = (
        yaml.safe_load((ROOT / "examples" / name).read_text())
        for name in ("github-actions.yml", "gitlab-ci.yml")
    )
    lines = [step.get("run", "") for step in github["jobs"]["gate"]["steps"]]
    commands = [line for line in lines + gitlab["gate"]["script"] if line.startswith("evalsvc")]
    flags = {word for command in commands for word in command.split() if word.startswith("--")}
    assert len(commands) == 2 and flags <= set(run_cli("gate", "--help").stdout.split())


@pytest.mark.parametrize("rule", [{"min_info": {"cash": 0}}, {"max_info": {"cash": 1}}])
def test_a_count_that_was_0_in_a_few_episodes_is_no_rate(gated, rule):
    run = gated[1].run(gated[0].run_id)
    few = tuple(one.model_copy(update={"info": {"cash": 0.0}}) for one in run.episodes[:2])
    run = run.model_copy(update={"episodes": few})
    [result] = check_info(run, gate_options(None, rule), stopped=False)
    assert result.outcome == "undecided"
