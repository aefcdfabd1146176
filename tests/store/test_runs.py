import json
import os
import shutil
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalsvc.api.runs import cache_usage, list_runs
from evalsvc.store.errors import EditedEvidence
from evalsvc.store.evidence import Evidence, read_evidence
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import file_sha256
from tests.store import samples
from tests.store.outside import contents, stock, whole_runs
from tests.support import run_cli

FIRST = "abc1000000000000"
ALL_STATES = "FROM states ORDER BY run_id, episode, step"


def test_listing_filters_and_pages(filled, db):
    def ids(**filters):
        return [row.run_id[:4] for row in list_runs(filled.db, **filters)]

    assert ids() == ids(env="cartpole", algorithm="Dueling-Double") == ["abc3", "abc2", "abc1"]
    assert ids(limit=1, offset=1) == ids(path="02.pt") == ["abc2"]
    assert ids(env="%") == ids(algorithm="dueling") == list_runs(db) == []
    table = run_cli("runs", "list", "--db", filled.db, "--limit", 2)
    assert len(table.stdout.splitlines()) == 4
    assert "--offset 2" in table.stderr
    rows = json.loads(run_cli("runs", "list", "--db", filled.db, "--json").stdout)
    assert [row["score_mean"] for row in rows] == [3.1, 2.1, 1.1]


def test_show_prints_the_evidence_file(filled):
    shown = run_cli("runs", "show", "abc1", "--db", filled.db).stdout
    assert shown == (filled.evidence / f"{FIRST}.json").read_text()


def test_delete_removes_one_run_and_import_undoes_it(store):
    states = stock(store.db, ALL_STATES)
    assert run_cli("runs", "delete", "abc1", "unknown", "--db", store.db).exit_code == 2
    assert whole_runs(store.db) == 3
    assert run_cli("runs", "delete", "abc1", "--db", store.db).stdout == f"Deleted {FIRST}\n"
    assert whole_runs(store.db) == 2
    assert stock(store.db, "SELECT count(*) FROM checkpoints") == [(2,)]
    assert stock(store.db, "SELECT count(*) FROM findings") == [(2,)]
    assert "Imported 1; 4" in run_cli("runs", "import", store.evidence, "--db", store.db).stdout
    assert stock(store.db, ALL_STATES) == states


def test_delete_can_take_the_evidence_too(store):
    run_cli("runs", "delete", "latest", "--with-evidence", "--db", store.db)
    assert list(store.evidence.glob("abc3*")) == []
    assert len(list(store.evidence.glob("abc2*"))) == 2


def test_import_from_another_machine_adds_each_record_once(store, tmp_path):
    model = store.keep_model(b"a model")
    info = samples.run().model.model_copy(update={"sha256": model.stem})
    store.commit(samples.run(4, model=info), samples.episodes())
    (store.evidence / "notes.json").write_text('{"kind": []}')
    team = Store(tmp_path / "team" / "evalsvc.duckdb")
    paths = (store.evidence, store.evidence / f"{FIRST}.json")
    assert "Imported 6; 0" in run_cli("runs", "import", *paths, "--db", team.db).stdout
    assert "Imported 0; 6" in run_cli("runs", "import", *paths, "--db", team.db).stdout
    for query in (ALL_STATES, "FROM runs ORDER BY run_id", "FROM verdicts", "FROM training_runs"):
        assert stock(team.db, query) == stock(store.db, query)
    assert team.model_path(model.stem).read_bytes() == b"a model"


def _edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def _rewrite(file, **changes):
    file.write_text(Evidence.of(read_evidence(file).model_copy(update=changes)).text())


def _swap_states(file):
    other = shutil.copy(file.with_name("abc2000000000000.parquet"), file.with_suffix(".parquet"))
    _rewrite(file, states_sha256=file_sha256(other))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: _edit(file, '"mean": 1.1', '"mean": 9.1'), "changed after"),
        (lambda file: _edit(file, '"format_version": 2', '"format_version": 3'), "Upgrade"),
        (lambda file: _edit(file, FIRST, "../outside"), "changed after"),
        (lambda file: file.write_text(file.read_text()[:500]), "not whole JSON"),
        (lambda file: file.write_text("[" * 100_000), "not whole JSON"),
        (lambda file: file.write_text(read_evidence(file).model_dump_json()), "no digest"),
        (lambda file: file.with_suffix(".parquet").unlink(), "Copy the two together"),
        (lambda file: file.with_suffix(".parquet").write_bytes(b"PAR1"), "changed or cut"),
        (_swap_states, "does not hold the states"),
    ],
)
def test_one_bad_file_and_nothing_is_imported(store, tmp_path, spoil, message):
    spoil(store.evidence / f"{FIRST}.json")
    result = run_cli("runs", "import", store.evidence, "--db", tmp_path / "team" / "a.duckdb")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "team").exists()


def test_another_record_under_a_held_id_is_refused(store):
    _rewrite(file := store.evidence / f"{FIRST}.json", command="another")
    before = contents(store.evidence)
    assert "differs" in run_cli("runs", "import", file, "--db", store.db).stderr
    assert contents(store.evidence) == before


def test_an_id_cannot_name_a_file_elsewhere():
    with pytest.raises(BadInput, match="id"):
        Evidence.of(samples.run(run_id="../outside"))


def test_reformatted_evidence_is_still_the_same(filled, tmp_path):
    original = filled.evidence / f"{FIRST}.json"
    text = json.dumps(json.loads(original.read_text()), indent="\t", sort_keys=True)
    saved = tmp_path / "baseline.json"
    saved.write_text(text.replace(".0,", ","), encoding="utf-8-sig", newline="\r\n")
    assert read_evidence(saved) == read_evidence(original)


@given(st.floats(allow_nan=False, allow_infinity=False), st.text())
def test_any_record_survives_its_file_and_no_changed_number_does(mean, command):
    run = samples.run(command=command)
    evidence = Evidence.of(
        run.model_copy(update={"score": run.score.model_copy(update={"mean": mean})})
    )
    assert Evidence.parse(evidence.text(), "it").record == evidence.record
    evidence.document["score"]["mean"] = mean / 2 or 1
    with pytest.raises(EditedEvidence):
        Evidence.parse(evidence.text(), "it")


def _aged(path, hours):
    os.utime(path, (time.time() - hours * 3600,) * 2)
    return path


def test_the_cache_loses_its_least_recently_used_folders(store, monkeypatch):
    for key, hours in {"used-again": 9, "oldest": 5, "old": 4, "newer": 3, "playing": 0}.items():
        (store.cache_folder(key) / "shard").write_bytes(bytes(1000))
        _aged(store.files / "cache" / key, hours)
    assert cache_usage(store.db).cache_bytes == 5000
    (store.cache_folder("used-again") / "another").write_bytes(bytes(1000))

    def kept_under(limit_bytes):
        monkeypatch.setenv("EVALSVC_CACHE_GB", str(limit_bytes / 1e9))
        store.commit(samples.run())
        return {folder.name for folder in store.files.glob("cache/*")}

    assert kept_under(4500) == {"used-again", "newer", "playing"}
    assert kept_under(0) == {"used-again", "playing"}
    assert "Cache: 0.0 MB" in run_cli("runs", "cache", "--clear", "--db", store.db).stdout
    assert cache_usage(store.db).cache_bytes == 0
    monkeypatch.setenv("EVALSVC_CACHE_GB", "lots")
    assert run_cli("runs", "cache", "--db", store.db).exit_code == 2


def test_trimming_drops_only_old_models_that_no_run_names(store):
    named, unnamed, young = (store.keep_model(content) for content in (b"a", b"b", b"c"))
    store.commit(samples.run(model=samples.run().model.model_copy(update={"sha256": named.stem})))
    _aged(named, 48), _aged(unnamed, 48)
    run_cli("runs", "cache", "--trim", "--db", store.db)
    assert set(store.files.glob("models/*")) == {named, young}


def test_a_damaged_kept_model_is_written_again(store):
    store.keep_model(b"model").write_bytes(b"modem")
    assert store.keep_model(b"model").read_bytes() == b"model"
