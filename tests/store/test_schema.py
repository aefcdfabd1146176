import json
import os
import re
import shutil
import sqlite3
import subprocess
from pathlib import Path

import duckdb
import jsonschema
import pytest

from evalsvc.api.runs import import_evidence
from evalsvc.store import database
from evalsvc.store.published import schema_files
from evalsvc.store.schema import sql as schema
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from tests.store import samples
from tests.store.outside import contents, held, stock, whole_runs
from tests.support import ROOT

VERSION_1 = Path(__file__).parent / "version-1"
QUERIES = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/queries.md").read_text(), re.DOTALL)
LAYOUT = "SELECT table_name, column_name, data_type FROM information_schema.columns ORDER BY ALL"
CONTRACT = {
    "checkpoints": "checkpoint_id path format algorithm train_steps train_seed parameters",
    "runs": "run_id checkpoint_id env_id protocol_id device precision episodes steps score_mean "
    "score_ci_low score_ci_high overestimation_gap gap_coverage max_abs_error action_agreement "
    "wall_seconds peak_ram_bytes peak_vram_bytes",
    "training_runs": "algorithm env_id seed steps updates device wall_seconds peak_ram_bytes "
    "peak_vram_bytes",
    "episodes": "run_id episode seed score steps end_reason trace_sha256",
    "states": "run_id episode step action reward value advantage q mc_return",
}


@pytest.fixture
def version_1(tmp_path):
    shutil.unpack_archive(VERSION_1 / "store.tar.xz", tmp_path, filter="data")
    return Store(tmp_path / "evalsvc.duckdb")


def test_published_schemas_are_current():
    published = {path.name: path.read_text() for path in (ROOT / "schemas").iterdir()}
    assert published == schema_files(), "Run `python -m evalsvc.store.published schemas`"


def test_evidence_meets_its_published_schema(filled):
    documents = [json.loads(file.read_text()) for file in filled.evidence.glob("*.json")]
    assert {document["kind"] for document in documents} == {"evaluation", "training", "gate"}
    for document in documents:
        published = json.loads(schema_files()[f"{document['kind']}.schema.json"])
        jsonschema.validate(document, published)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(document | {"command": None}, published)


def test_the_contracts_columns_exist_and_all_are_explained(filled):
    for table, names in CONTRACT.items():
        assert stock(filled.db, f"SELECT {', '.join(names.split())} FROM {table}")
    unexplained = "WHERE NOT internal AND coalesce(comment, column_name) = column_name"
    assert stock(filled.db, f"SELECT column_name FROM duckdb_columns() {unexplained}") == []


def test_every_documented_query_answers(filled):
    assert len(QUERIES) >= 12
    for query in QUERIES:
        assert filled.query(query).rows, query


def test_no_documented_query_shows_the_mean_of_a_run_that_stopped_early(store):
    queries = [query for query in QUERIES if "score_mean" in query]
    before = [store.query(query).rows for query in queries]
    store.commit(samples.run(9, stopped_early=True), samples.episodes())
    assert [store.query(query).rows for query in queries] == before != []


def test_the_file_is_in_the_format_of_duckdb_1_4(store):
    store.commit(samples.run(), samples.episodes())
    [(tags,)] = stock(store.db, "SELECT tags FROM duckdb_databases() WHERE path IS NOT NULL")
    assert tags["storage_version"].startswith("v1.4")


@pytest.mark.long
def test_a_real_1_4_client_runs_the_documented_queries(store):
    if not (python := os.environ.get("EVALSVC_TEST_DUCKDB_14")):
        pytest.skip("`make test-long` sets EVALSVC_TEST_DUCKDB_14 to a Python with duckdb 1.4")
    store.commit(samples.run(9), samples.episodes(atoms=4))
    queries = [*QUERIES, *(f"FROM {name}" for (name,) in store.query("SHOW TABLES").rows)]
    script = (
        "import duckdb, sys; assert duckdb.__version__.startswith('1.4')\n"
        "client = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == 'True')\n"
        "print([len(client.execute(query).fetchall()) for query in sys.argv[3:]])\n"
        "assert client.execute('FROM duckdb_columns() WHERE NOT internal AND comment IS NULL')"
        ".fetchall() == []"
    )
    expected = [len(store.query(query).rows) for query in queries]
    for read_only in ("True", "False"):
        output = subprocess.check_output([python, "-c", script, store.db, read_only, *queries])
        assert json.loads(output) == expected
    store.commit(samples.run(), samples.episodes())
    assert whole_runs(store.db) == 5


def test_a_version_1_store_opens_with_todays_tables(version_1, filled):
    layout = version_1.query(LAYOUT).rows
    assert layout == filled.query(LAYOUT).rows, "A change to a table needs a new SCHEMA_VERSION"
    assert version_1.run("latest").score.mean == 1.1
    version_1.commit(samples.run(), samples.episodes())
    assert whole_runs(version_1.db) == 2


def test_version_1_evidence_imports(db):
    assert len(import_evidence([VERSION_1], db).added) == 3
    assert whole_runs(db) == 1


def test_an_older_store_gains_what_it_lacks_or_stays_as_it_was(version_1, filled, monkeypatch):
    _execute(version_1.db, "ALTER TABLE state_rows DROP COLUMN td_error; DROP TABLE findings")
    with monkeypatch.context() as broken:
        broken.setattr(schema, "insert_rows", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            version_1.query("SELECT 1")
    assert stock(version_1.db, "FROM store_info") == [(1,)]
    assert stock(version_1.db, "SELECT count(*) FROM runs") == [(1,)]

    assert version_1.query(LAYOUT).rows == filled.query(LAYOUT).rows
    assert version_1.query("SELECT count(td_error), count(q) FROM states").rows == [(0, 10)]
    assert version_1.query("SELECT code, schema_version FROM findings, store_info").rows == [
        ("stalled", database.SCHEMA_VERSION)
    ]
    new = "SELECT env_kwargs, stopped_early, reproducible FROM runs"
    assert version_1.query(new).rows == [("{}", False, None)]


def test_an_older_store_that_a_shell_holds_is_read_from_a_copy(version_1, impatient):
    with held(version_1.db):
        assert version_1.query("SELECT count(*) FROM runs WHERE NOT stopped_early").rows == [(1,)]
    assert stock(version_1.db, "FROM store_info") == [(1,)]


def test_the_runs_of_a_format_1_score_gate_are_known_to_have_stopped_early(db):
    store, old = Store(db), {"format_version": 1}
    full, baseline = samples.run(1, **old), samples.run(2, **old)
    candidate = samples.run(3, command="evalsvc gate a.pt --baseline b.pt --max-drop 1", **old)
    verdict = samples.verdict(candidate)
    played = verdict.candidate.model_copy(update={"run_id": baseline.run_id})
    for record in (
        full,
        baseline,
        candidate,
        verdict.model_copy(update=old | {"baseline": played}),
    ):
        store.commit(record)
    flags = store.query("SELECT stopped_early FROM runs ORDER BY created_at").rows
    assert flags == [(False,), (True,), (True,)]
    assert store.run(candidate.run_id).stopped_early


def test_arguments_tags_and_info_reach_their_tables(db):
    store, plain = Store(db), samples.run()
    changes = {
        "protocol": plain.protocol.model_copy(update={"env_kwargs": {"map": ["SF", "FG"]}}),
        "episodes": [one.model_copy(update={"info": {"won": 1.0}}) for one in plain.episodes],
    }
    store.commit(samples.run(tags={"team": "a"}, **changes))
    assert store.query("SELECT env_kwargs ->> '$.map[1]' FROM runs").rows == [("FG",)]
    assert store.query("SELECT key, value FROM tags").rows == [("team", "a")]
    info = store.query("SELECT episode, key, value FROM episode_info ORDER BY ALL").rows
    assert info == [(0, "won", 1), (1, "won", 1)]


def _execute(db, sql):
    with duckdb.connect(db) as connection:
        connection.execute(sql)


def _as_sqlite(db):
    db.unlink()
    sqlite3.connect(db).execute("CREATE TABLE mine (a)").connection.close()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda db: _execute(db, "UPDATE store_info SET schema_version = 99"), "Upgrade evalsvc"),
        (lambda db: _execute(db, "DROP TABLE store_info"), "holds other data"),
        (lambda db: db.write_text("score\n1\n"), "not an evalsvc store"),
        (lambda db: db.write_bytes(db.read_bytes()[:20_000]), "damaged"),
        (_as_sqlite, "not an evalsvc store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_untouched(store, spoil, message):
    spoil(store.db)
    before = contents(store.db.parent)
    for use in (
        lambda: store.commit(samples.run(), samples.episodes()),
        lambda: store.keep_model(b"onnx"),
        lambda: store.query("SELECT 1"),
    ):
        with pytest.raises(BadInput, match=message):
            use()
    assert contents(store.db.parent) == before
