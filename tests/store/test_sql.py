import csv
import io
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from evalsvc.api.sql import limited_query, write_rows
from evalsvc.cli.main import cli
from evalsvc.system.errors import BadInput, MachineError
from tests.service.processes import until
from tests.store.outside import contents
from tests.support import random_checkpoint, run_cli

LIMITS = {"seconds": 30, "memory_bytes": 100 << 20, "max_rows": 5}


@pytest.fixture
def sql(filled):
    return lambda query, *flags: run_cli("sql", query, "--db", filled.db, *flags)


def test_a_table_lines_up(sql):
    result = sql(
        "FROM (VALUES ('a', 1 / 3, [1.5::FLOAT], NULL), (e'b\\n' || chr(27), 2e6, [], true))"
    )
    assert result.stdout.splitlines() == [
        "col0         col1  col2   col3",
        "-------  --------  -----  ----",
        "a        0.333333  [1.5]  NULL",
        r"b\n\x1b   2000000  []     true",
    ]


def test_json_is_strict_and_keeps_every_column(sql):
    query = "SELECT 1 a, 2 a, 3 a_1, 'nan'::DOUBLE b, 1.5 c, DATE '2026-01-02' d, {x: [1]} e"
    assert json.loads(sql(query, "--json").stdout) == [
        {"a": 1, "a_2": 2, "a_1": 3, "b": None, "c": 1.5, "d": "2026-01-02", "e": {"x": [1]}}
    ]
    assert sql("FROM runs WHERE false", "--json").stdout == "[]\n"


@pytest.mark.parametrize("flags", [(), ("--json",), ("--csv",)])
def test_every_type_prints(sql, flags):
    assert sql("FROM test_all_types()", *flags).exit_code == 0


def test_long_results_come_whole(sql):
    query = "SELECT range AS n FROM range(5000)"
    assert json.loads(sql(query, "--json").stdout) == [{"n": n} for n in range(5000)]
    assert sql(query, "--csv").stdout.split() == ["n", *map(str, range(5000))]
    assert sql(query).stdout.split()[2:] == list(map(str, range(5000)))


def test_csv_text_never_becomes_a_formula(sql):
    query = """SELECT '=cmd()' AS "@x", ' +A1' b, '-2+3' c, -2.5 d, '-7' e, NULL f, [1, 2] g"""
    assert list(csv.reader(io.StringIO(sql(query, "--csv").stdout))) == [
        ["'@x", "b", "c", "d", "e", "f", "g"],
        ["'=cmd()", "' +A1", "'-2+3", "-2.5", "-7", "", "[1, 2]"],
    ]


@given(st.text(), st.floats(allow_nan=False))
def test_csv_round_trips(text, number):
    out = io.StringIO(newline="")
    write_rows(["text", "number"], [(text, number)], out, "csv")
    out.seek(0)
    _, (cell, digits) = csv.reader(out)
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(("=", "@"))
    assert float(digits) == number


def test_pivot_and_standard_input_work(filled):
    def answer(encoding):
        query = (
            "-- é\r\nWITH ends AS (SELECT end_reason FROM episodes)\r\nPIVOT ends ON end_reason;"
        )
        words = ["sql", "-", "--db", str(filled.db), "--json"]
        return CliRunner().invoke(cli, words, input=query.encode(encoding))

    assert json.loads(answer("utf-8-sig").stdout) == [{"terminated": 3, "truncated": 3}]
    for encoding in ("utf-16", "cp1252"):
        assert "Save it as UTF-8" in answer(encoding).stderr


def test_the_word_copy_is_no_command(sql):
    assert json.loads(sql("SELECT 'a copy' AS copy", "--json").stdout) == [{"copy": "a copy"}]


@pytest.mark.parametrize(
    "query",
    [
        "WITH x AS (COPY (SELECT 1) TO '{file}') FROM x",
        "WITH x AS (COPY (SELECT 1) TO '{file}') PIVOT episodes ON end_reason",
        "FROM query('WITH x AS (CO' || 'PY (SELECT 1) TO ''{file}'') FROM x')",
    ],
)
def test_a_query_cannot_write_in_the_folder_that_another_spills_to(store, query):
    (spill := store.db.with_name(f"{store.db.name}.tmp")).mkdir()
    result = run_cli("sql", query.format(file=spill / "out.csv"), "--db", store.db)
    assert (result.exit_code, contents(spill)) == (2, {})


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM runs",
        "SELECT 1; DROP TABLE runs",
        "COPY (SELECT 1) TO '{db}'",
        "COPY (PIVOT episodes ON end_reason) TO '{db}'",
        "EXPLAIN ANALYZE COPY (SELECT 1) TO '{db}.wal'",
        "FROM enable_profiling(format = 'json', save_location = '{db}')",
        "FROM read_text('{folder}/*.json')",
        "ATTACH '{folder}/other.duckdb'",
        "SET enable_external_access = true",
        "SELECT nonsense FROM runs",
        "SELEC 1",
        "WITH x AS (DELETE FROM runs RETURNING *) FROM x",
        "SELECT INTERVAL 2000000000 DAYS",
        "",
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "SELECT 1" + " " * 1_000_000,
    ],
    ids=lambda query: query[:30],
)
def test_a_bad_query_is_explained_and_changes_nothing(filled, sql, query):
    before = contents(filled.db.parent)
    result = sql(query.format(db=filled.db, folder=filled.db.parent), "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("Error: ")
    assert contents(filled.db.parent) == before


def test_a_missing_store_is_not_created(db):
    result = run_cli("sql", "SELECT 1", "--db", db)
    assert result.exit_code == 2
    assert "--db" in result.stderr
    assert not db.parent.exists()


def test_other_peoples_queries_have_limits(filled):
    answer = limited_query("SELECT step, q FROM states", filled.db, **LIMITS)
    assert (answer.columns, len(answer.rows), answer.truncated) == (["step", "q"], 5, True)
    with pytest.raises(BadInput, match="stopped"):
        limited_query(
            "SELECT sum(range) FROM range(1e13::BIGINT)", filled.db, **LIMITS | {"seconds": 0.2}
        )
    with pytest.raises(MachineError, match="memory"):
        limited_query("SELECT list(range) FROM range(1e8::BIGINT)", filled.db, **LIMITS)


def test_sql_starts_light_and_ends_quietly_in_a_pipe(filled):
    script = (
        "import atexit, os, sys; from evalsvc.cli.main import main\n"
        "heavy = {'pydantic', 'pandas', 'torch', 'seaborn'}\n"
        "errors = open(os.dup(2), 'w')\n"
        "atexit.register(lambda: print(heavy & set(sys.modules), file=errors, flush=True)); main()"
    )
    endless = "FROM range(1e12::BIGINT)"
    command = [sys.executable, "-c", script, "sql", endless, "--csv", "--db", filled.db]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\r\n"
        process.stdout.close()
        assert process.stderr.read() == b"set()\n"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT sum(hash(i)) FROM range(1_000_000_000_000) AS numbers(i)",
        "SELECT count(*) FROM range(3_000_000) a(i), range(3_000_000) b(j) WHERE hash(i, j) = 0",
    ],
)
def test_ctrl_c_ends_a_long_query(filled, query):
    command = [sys.executable, "-m", "evalsvc", "sql", query, "--db", filled.db]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: process.cpu_times().user > 1.5)
            process.send_signal(signal.SIGINT)
            _, message = process.communicate(timeout=60)
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert (process.returncode, message.split(".")[0]) == (130, "Interrupted")


def test_ctrl_c_in_one_of_our_own_queries_is_no_failed_gate(db, tmp_path, monkeypatch):
    def interrupted(connection, *_):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        connection.execute("SELECT sum(hash(i)) FROM range(100_000_000_000) AS numbers(i)")

    monkeypatch.setattr("evalsvc.store.states._write_part", interrupted)
    result = run_cli("evaluate", random_checkpoint(tmp_path / "a.pt"), "--episodes", 1, "--db", db)
    assert result.exit_code == 130
    assert not list(db.parent.glob("*.files/staging/*"))
