"""Each link of the chain is broken in turn, and `verify` must name that link."""

import json
import shutil
import sys
import threading

import duckdb
import gymnasium as gym
import pytest

from evalsvc import BadInput, evaluate, gate, verify
from evalsvc.analysis.scores.summary import summarise_scores
from evalsvc.spec.results.run import Run
from evalsvc.store.evidence import Evidence, read_evidence
from evalsvc.store.store import Store
from evalsvc.system.files import file_sha256
from evalsvc.verification.summary import check_summary
from tests.gating.agents import GOOD, changed, shift_values
from tests.support import ROOT, random_checkpoint, run_cli


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    return folder, evaluate(GOOD, episodes=2, db=folder / "evalsvc.duckdb", workers=1)


@pytest.fixture
def file(original, db):
    shutil.copytree(original[0], db.parent)
    return db.parent / f"{original[1].run_id}.json"


def edit(file, change, *, forge_digest=True):
    document = json.loads(file.read_text())
    change(document)
    if forge_digest:
        del document["digest"]
        document = Evidence.of(Run.model_validate(document)).document
    file.write_text(json.dumps(document))


def first_mismatch(source, db, **options):
    check = verify(source, db=db, **options).mismatch
    return f"{check.name}: {check.detail}"


def test_a_run_verifies_from_the_store_and_from_its_files_alone(file, db, tmp_path):
    assert {check.status for check in verify("latest", db=db).checks} == {"ok"}
    result = run_cli("verify", file, "--db", tmp_path / "none.duckdb")
    assert result.exit_code == 0
    assert "SKIPPED   model" in result.stdout and "gives the stored Q" in result.stdout
    assert not list(tmp_path.glob("none.*"))


def test_a_run_of_format_1_verifies_with_students_intervals(db, tmp_path):
    folder = shutil.copytree(ROOT / "tests/verification/format-1", tmp_path / "old")
    [file] = folder.glob("*.json")
    checks = {check.name: check.status for check in verify(file, db=db, workers=1).checks}
    assert (checks["summary"], checks["replay"]) == ("ok", "ok")
    edit(file, lambda document: document["score"].update(ci_low=70))
    assert first_mismatch(file, db).startswith("summary: score.ci_low")


def test_an_edited_file_is_caught_and_the_edit_is_located(file, db):
    edit(file, lambda document: document["score"].update(mean=499), forge_digest=False)
    result = run_cli("verify", file, "--db", db)
    assert result.exit_code == 1
    assert "score.mean is 499.0, but the episodes give 500.0" in result.stdout
    assert "changed after it was written" in first_mismatch("latest", db)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda d: d["protocol"].update(epsilon=0.1), "summary: protocol_id"),
        (lambda d: d["episodes"][1].update(seed=7), "replay: Episode 1 (seed 7)"),
        (lambda d: d["episodes"][1].update(trace_sha256="0"), "(seed 1): trace_sha256"),
        (lambda d: d["gap"].update(mean=0), "replay: gap.mean"),
        (lambda d: d["gap"].update(ci_high=1e6), "replay: gap.ci_high"),
        (lambda d: d["model"].update(sha256="0"), "export: "),
        (lambda d: d.update(states_sha256="0"), "states: "),
    ],
)
def test_a_forged_digest_hides_nothing(file, db, change, named):
    edit(file, change)
    assert named in first_mismatch(file, db)


@pytest.mark.parametrize(
    ("column", "named"),
    [
        ("if(step = 3, 2, reward) AS reward", "the reward at step 3 is 2.0"),
        ("if(step = 3, 1 - action, action) AS action", "the action at step 3"),
        ("list_transform(q, lambda x: x + 1) AS q", "q at step 0"),
        ("step = 3 OR stalled AS stalled", "stalled at step 3"),
        ("step <> 3 AND in_gap AS in_gap", "in_gap at step 3"),
    ],
)
def test_forged_states_are_caught_at_their_step(file, db, column, named):
    states = file.with_suffix(".parquet")
    rows = duckdb.read_parquet(str(states.rename(file.with_suffix(".old"))))
    rows.project(f"* REPLACE ({column})").write_parquet(str(states))
    edit(file, lambda document: document.update(states_sha256=file_sha256(states)))
    assert named in first_mismatch(file, db)


def test_a_replay_that_differs_names_the_libraries_that_do(file, db):
    def elsewhere(document):
        document["engine"]["versions"]["box2d"] = "2.3.0"
        document["episodes"][1]["trace_sha256"] = "0"

    edit(file, elsewhere)
    assert "The run used box2d 2.3.0, and" in first_mismatch(file, db)


def test_greedy_play_cannot_pass_for_play_with_random_actions(file, db):
    honest = evaluate(GOOD, epsilon=0.9, episodes=2, db=db, workers=1)
    last = verify(honest.run_id, db=db).checks[-1]
    assert (last.name, last.status) == ("actions", "ok")
    protocol = {"protocol": honest.protocol.model_dump(), "protocol_id": honest.protocol_id}
    edit(file, lambda document: document.update(protocol))
    assert first_mismatch(file, db).startswith("actions: Episode 0 (seed 0)")


def test_another_checkpoint_model_or_row_is_caught(file, db, original, tmp_path):
    other = changed(tmp_path / "other.pt", shift_values)
    assert first_mismatch(file, db, checkpoint=other).startswith("checkpoint: ")
    with duckdb.connect(db) as connection:
        connection.execute("UPDATE episodes SET score = 1 WHERE episode = 1")
    assert "episodes.score in row 1" in first_mismatch("latest", db)
    Store(db).model_path(original[1].model.sha256).write_bytes(b"other")
    assert first_mismatch(file, db).startswith("model: ")


def test_code_that_a_file_names_is_never_imported(file, db, tmp_path, monkeypatch):
    (tmp_path / "named_in_evidence.py").write_text("def build(): ...")
    monkeypatch.chdir(tmp_path)

    def name_code(document):
        document["command"] += " --model named_in_evidence:build"
        document["protocol"]["env_factory"] = "named_in_evidence:build"
        content = {key: value for key, value in document.items() if key != "digest"}
        run = Run.model_validate(content)
        document["protocol_id"] = run.protocol.protocol_id
        document["score"] = summarise_scores(run.episodes, run.protocol).model_dump()

    edit(file, name_code)
    with pytest.raises(BadInput, match="If you trust it, add --env-factory"):
        verify(file, db=db)
    assert "named_in_evidence" not in sys.modules


def test_evidence_with_no_states_cannot_pass_for_verified(file, db):
    file.with_suffix(".parquet").unlink()
    assert run_cli("verify", file, "--db", db).exit_code == 2


def test_an_atari_verdict_verifies_with_its_serve_rule_and_precision(db, tmp_path):
    agent = random_checkpoint(tmp_path / "breakout.pt", "ALE/Breakout-v5")
    play = {"serve": "fire", "max_steps": 40, "episodes": 2, "precision": "int8", "workers": 1}
    verdict = gate(agent, max_error=1, db=db, **play)
    checks = verify(db.parent / f"{verdict.verdict_id}.json", db=db).checks
    assert {check.status for check in checks} == {"ok"}


def test_a_run_in_a_factorys_environment_verifies_with_that_factory(db):
    def short():
        return gym.make("CartPole-v1", max_episode_steps=20)

    evaluate(GOOD, episodes=3, env_factory=short, db=db)
    assert verify("latest", db=db, env_factory=short, workers=2).mismatch is None
    doubled = first_mismatch(
        "latest", db, env_factory=lambda: gym.wrappers.TransformReward(short(), lambda r: 2 * r)
    )
    assert "the reward at step 0" in doubled
    lock = threading.Lock()
    with pytest.raises(BadInput, match="cannot be sent to the worker"):
        verify("latest", db=db, env_factory=lambda: lock and short())


def test_a_run_that_kept_no_states_is_played_again_or_refused(file, db, tmp_path):
    edit(file, lambda document: document.update(states_sha256=None))
    statuses = {check.name: check.status for check in verify(file, db=db).checks}
    assert (statuses["replay"], statuses["actions"]) == ("skipped", "ok")
    edit(file, lambda document: document["episodes"][1].update(trace_sha256="0" * 64))
    assert first_mismatch(file, db).startswith("actions: Episode 1")
    edit(file, lambda document: document["checkpoint"].update(path="gone.pt"))
    with pytest.raises(BadInput, match="kept no states"):
        verify(file, db=tmp_path / "none.duckdb")


@pytest.mark.parametrize(("name", "cut_short"), [("cartpole", 3), ("breakout", 2)])
def test_a_run_of_format_1_that_a_cap_cut_short_is_labelled(db, name, cut_short):
    file = ROOT / "tests/verification/capped" / f"{name}.json"
    run = read_evidence(file)
    assert run.score.cut_short == cut_short
    assert run.score.human_normalised == json.loads(file.read_text())["score"]["human_normalised"]
    check_summary(run)
