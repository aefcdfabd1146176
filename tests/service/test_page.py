"""The web page in real Chromium."""

# ruff: noqa: F811

import csv
import hashlib
import json
import re
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
import torch
from playwright.sync_api import expect

import evalsvc
from evalsvc.service.forms import EvaluationForm, GateForm
from evalsvc.service.jobs.folders import JobFolders
from evalsvc.service.jobs.job import Job
from evalsvc.store.store import Store
from tests.agents.muzero_general import Dense, save
from tests.browser import TOO_WIDE, assert_usable, browser, tab  # noqa: F401
from tests.service.processes import Server, until
from tests.service.visitor import downloaded, fill, page, run_of, sign_in, start  # noqa: F401
from tests.store import samples
from tests.support import random_checkpoint

MARKUP = "<img src=x onerror=alert(1)>"
LONG_NAME = f"{'a_very_long_name_' * 6}step5.pt"


def cancel_all(server):
    for job in server.http.get("/api/jobs").json():
        server.http.post(f"/api/jobs/{job['job_id']}/cancel")


@pytest.fixture
def bare(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
    torch.save(torch.nn.Sequential(*layers).state_dict(), tmp_path / "bare.pth")
    return tmp_path / "bare.pth"


def test_signing_in_and_out(page, server):
    page.goto(f"{server.url}/?utm_source=x#sql")
    page.fill("#token", "not the token")
    page.keyboard.press("Enter")
    page.get_by_text("not this server's token").wait_for()
    assert_usable(page, "login")
    page.fill("#token", server.token)
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Runs").wait_for()
    assert page.url == f"{server.url}/?utm_source=x#sql"
    page.goto(f"{server.url}/login?next=//elsewhere.invalid/")
    page.wait_for_url(f"{server.url}/")
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/login")
    page.goto(f"{server.url}/jobs")
    page.get_by_role("heading", name="Sign in").wait_for()


def test_the_form_has_every_field_of_a_request(page, server):
    sign_in(page, server)
    names = page.locator("#upload-form [name]").evaluate_all("all => all.map(one => one.name)")
    assert set(names) == {*GateForm.model_fields, *EvaluationForm.model_fields}
    fill(page)
    assert_usable(page, "form")


@pytest.mark.long
def test_bare_weights_are_asked_for_gamma_and_nothing_stays_in_the_form(
    page, server, bare, agent, tmp_path
):
    sign_in(page, server)
    row = start(page, checkpoint=bare, env="CartPole-v1", assume="standard", episodes=2)
    expect(row).to_contain_text("Give “Gamma”")
    row.get_by_role("button", name="Change and resend").click()
    expect(page.get_by_label("Gamma")).to_be_focused()
    (spec := tmp_path / "spec.toml").write_text('activation = "relu"\n')
    run = run_of(server, start(page, gamma=0.9, reward_clip="no", spec=spec))
    assert (run["training"]["gamma"], run["gap"]["null_reason"]) == (0.9, None)

    row = start(page, checkpoint=agent)
    job = server.job(row.get_attribute("id").removeprefix("job-"))
    assert job["options"] == {}
    cancel_all(server)


def test_a_refusal_names_the_forms_own_field(page, server, run_id, agent, bare):
    sign_in(page, server)
    for fields, label in [
        ({"episodes": 999_999}, "Episodes"),
        ({"gamma": 2}, "Gamma"),
        ({"baseline_run": run_id}, "Max drop"),
        ({"baseline_run": "no such/run", "max_drop": 1}, "Baseline run"),
        ({"baseline_run": "fffffff", "max_drop": 1}, "Baseline run"),
        ({"baseline_run": run_id, "max_drop": "a little"}, "Max drop"),
        ({"env": "nets:Env-v0"}, "Env"),
        ({"tag": "no equals sign"}, "Tags"),
    ]:
        page.evaluate("document.forms[0].reset()")
        fill(page, checkpoint=agent, **fields)
        page.click("#start")
        expect(page.locator("#upload-error")).to_contain_text(f"“{label}”")
        expect(page.get_by_label(label, exact=True)).to_have_attribute("aria-invalid", "true")
        message = page.inner_text("#upload-error")
        assert not re.search(rf"--|\^|evalsvc |openapi|{server.db.parent}", message), message
    page.evaluate("document.forms[0].reset()")
    row = start(page, checkpoint=bare, env="CartPole-v1")
    expect(row).to_contain_text("“Assume” = standard")
    assert not re.search("--|evalsvc ", row.inner_text())
    page.goto(f"{server.url}/runs/fffffff")
    assert str(server.db.parent) not in page.inner_text("main")
    assert_usable(page, "problem")


@pytest.mark.long
def test_a_planner_is_evaluated_and_its_visits_are_shown(page, server, tmp_path):
    sign_in(page, server)
    path = save(Dense(4, 2), tmp_path / "model.checkpoint")
    row = start(page, checkpoint=path, env="CartPole-v1", gamma=0.9, simulations=8, episodes=1)
    row.get_by_role("link", name="Report").click()
    page.wait_for_selector(".explorer[data-step]")
    assert "Visit share" in page.inner_text(".explorer thead")
    visits = [8 * float(text) for text in page.locator("[data-column=policy]").all_inner_texts()]
    assert sum(visits) == 8 and all(count.is_integer() for count in visits)
    assert_usable(page, "report-planner")


@pytest.mark.long
def test_a_companion_file_is_read_beside_its_checkpoint(page, server, tmp_path):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("CartPole-v1", seed=0))
    PPO("MlpPolicy", env, n_steps=64, seed=0).learn(64).save(agent := tmp_path / "ppo.zip")
    env.save(statistics := tmp_path / "vecnormalize.pkl")
    options = {"env": "CartPole-v1", "episodes": 2}
    local = evalsvc.evaluate(agent, db=tmp_path / "local.duckdb", workers=1, sample=True, **options)
    sign_in(page, server)
    row = start(page, checkpoint=agent, companion=statistics, sample="yes", **options)
    run = run_of(server, row)
    assert run["model"]["sha256"] == local.model.sha256
    assert run["episodes"][1]["trace_sha256"] == local.episodes[1].trace_sha256


@pytest.mark.long
def test_inspecting_bare_weights_gives_a_spec_that_reads_them(page, server, bare):
    sign_in(page, server)
    row = start(page, "text=Inspect", checkpoint=bare, env="CartPole-v1")
    spec = bare.with_name("draft.toml")
    spec.write_bytes(downloaded(page, row.get_by_role("link", name="Draft spec")).read_bytes())
    assert "Scores" in row.inner_text()
    page.locator("[name=robustness]").check()
    row = start(page, checkpoint=bare, spec=spec, episodes=2)
    expect(row).to_contain_text("epsilon 0.05")


@pytest.mark.long
def test_several_files_with_tags_are_listed_and_compared(page, server, run_id, tmp_path):
    sign_in(page, server)
    files = [random_checkpoint(tmp_path / name) for name in (LONG_NAME, "step-5000.pt")]
    fill(page, checkpoint=files, tag="training=second\nlr=0.1", episodes=4, seed=3, max_steps=60)
    before = len(server.http.get("/api/jobs").json())
    page.dblclick("#start")
    rows = page.locator("#run-list tr", has_text="training=second")
    expect(rows).to_have_count(2)
    assert len(server.http.get("/api/jobs").json()) == before + 2
    assert_usable(page, "home")
    rows.first.get_by_role("checkbox").check()
    assert page.is_disabled("#compare")
    page.check(f"[value='{run_id}']")
    page.click("#compare")

    [untrained] = server.http.get("/api/runs", params={"path": "step-5000"}).json()["runs"]
    sides = [("cartpole.pt", 60), ("step-5000.pt", untrained["score_mean"])]
    for first, second in (sides, sides[::-1]):
        expect(page.locator("h1")).to_have_text(f"From {first[0]} to {second[0]}")
        assert page.locator(".side b").all_inner_texts() == [first[0], second[0]]
        scores = [float(text) for text in page.locator("strong").all_inner_texts()[:3]]
        assert scores == pytest.approx([first[1], second[1], second[1] - first[1]])
        if first is sides[0]:
            assert_usable(page, "comparison")
            page.get_by_role("link", name="Swap").click()


@pytest.mark.long
def test_the_served_report_gives_no_flags_and_leads_to_the_files(page, server, run_id):
    sign_in(page, server)
    page.locator(f"#run-{run_id}").get_by_role("link", name="Report").click()
    page.locator("input[type=range][max='59']").fill("7")  # the explorer's script sets max
    page.wait_for_selector('.explorer[data-step="7"]')
    assert "--" not in page.locator(".verdict").inner_text()
    page.get_by_role("link", name="Download its evidence").click()
    page.wait_for_url(f"**/runs/{run_id}")


def test_a_runs_files_are_downloaded(page, server, run_id):
    sign_in(page, server)
    page.locator(f"#run-{run_id}").get_by_role("link", name="Files").click()
    files = {
        name: downloaded(page, page.get_by_role("link", name=name, exact=True)).read_bytes()
        for name in ("Evidence", "States", "Model")
    }
    run = json.loads(files["Evidence"])
    assert hashlib.sha256(files["States"]).hexdigest() == run["states_sha256"]
    assert hashlib.sha256(files["Model"]).hexdigest() == run["model"]["sha256"]


@pytest.mark.long
def test_the_best_of_several_files_is_picked(page, server, agent, tmp_path):
    (broken := tmp_path / LONG_NAME).write_text("no checkpoint")
    files = [random_checkpoint(tmp_path / "untrained.pt"), agent, broken]
    sign_in(page, server)
    row = start(page, "text=Pick the best", checkpoint=files, episodes=2, max_steps=60)
    expect(row).to_contain_text("The best is cartpole.pt. It scores 60 on fresh seeds")
    assert f"took no part {LONG_NAME}" in row.inner_text()
    row.get_by_text("The race").click()
    assert [line.split(":")[0] for line in row.locator("li").all_inner_texts()] == [
        "cartpole.pt",
        "untrained.pt",
    ]
    assert run_of(server, row)["checkpoint"]["path"] == "cartpole.pt"
    assert page.evaluate(TOO_WIDE) == []
    row.get_by_role("button", name="Change and resend").click()
    assert page.eval_on_selector("[name=checkpoint]", "field => field.files.length") == 3


def test_runs_of_other_programs_appear_and_markup_stays_text(page, server):
    sign_in(page, server)
    page.fill("[name=path]", MARKUP)
    page.fill("[name=algorithm]", "DUEL")
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    run = samples.run(9, tags={MARKUP[:8]: MARKUP})
    checkpoint = run.checkpoint.model_copy(update={"path": MARKUP})
    Store(server.db).commit(run.model_copy(update={"checkpoint": checkpoint}), samples.episodes())
    expect(page.locator("#run-list .name b")).to_have_text([MARKUP])

    listed = page.inner_text("#run-list code")
    values = "path, 9007199254740993, ['nan'::DOUBLE, NULL], NULL"
    page.fill("[name=sql]", f"SELECT {values} FROM run_checkpoints WHERE run_id = '{listed}'")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("1 row", exact=True).wait_for()
    cells = [MARKUP, "9007199254740993", "[NaN, NULL]", "NULL"]
    assert page.locator("#answer td").all_inner_texts() == cells
    page.fill("[name=sql]", "DROP TABLE records")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("SQL here only reads").wait_for()
    assert page.inner_text("#sql-note") == "" and page.is_hidden("#answer")
    assert page.locator("img").count() == 0


def test_many_rows_come_in_pages_and_as_a_file(page, server, run_id):
    sign_in(page, server)
    page.fill(
        "[name=sql]", f"SELECT * FROM states WHERE run_id = '{run_id}' ORDER BY episode, step"
    )
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("button", name="Next rows").click()
    expect(page.locator("#sql-note")).to_have_text("Rows 101 to 200; there are more")
    assert page.locator("#answer tbody tr").count() == 100
    with downloaded(page, page.get_by_role("button", name="Download as CSV")).open() as file:
        rows = list(csv.reader(file))
    assert len(rows) == 1 + 4 * 60
    assert (
        page.locator("#answer tbody tr").first.locator("td").all_inner_texts()[:4] == rows[101][:4]
    )


@pytest.mark.long
def test_a_gates_progress_only_rises_and_keeps_focus_and_scroll(page, server, slow_job):
    sign_in(page, server)
    fill(page)
    for end, value in enumerate(["0", "1000000"]):  # so wide that no batch can decide
        page.locator("[name=score_range]").nth(end).fill(value)
    row = start(page, checkpoint=slow_job[0], min_score=10, max_steps=60)
    cancel = row.get_by_role("button", name="Cancel")
    cancel.focus()
    page.add_style_tag(content="#jobs .scroll { max-height: 50px }")
    box = page.locator("#jobs .scroll")
    box.evaluate("box => box.scrollTop = 20")
    seen = []

    def moved_twice():
        seen.append(int(row.locator("progress").get_attribute("value")))
        return len(set(seen)) > 2

    until(moved_twice)
    assert seen == sorted(seen)
    assert "of at most 500 episodes" in row.inner_text()
    assert cancel.evaluate("button => button === document.activeElement")
    assert box.evaluate("box => box.scrollTop") == 20
    page.keyboard.press("Enter")
    expect(row).to_contain_text("cancelled")


@pytest.fixture
def history(db):
    """A store with six finished jobs. The oldest is a gate that failed against a baseline."""
    store, (baseline, candidate) = Store(db), (samples.run(1), samples.run(2))
    verdict = samples.verdict(candidate)
    verdict = verdict.model_copy(update={"baseline": samples.verdict(baseline).candidate})
    for run in (baseline, candidate):
        store.commit(run, samples.episodes())
    store.commit(verdict)
    gate = {"kind": "gate", "outcome": "fail"} | verdict.model_dump(
        include={"run_id", "verdict_id"}
    )
    for number in range(6):
        made = samples.START + timedelta(minutes=number)
        fields = gate if number == 0 else {"kind": "evaluation", "run_id": baseline.run_id}
        times = {"created_at": made, "finished_at": made + timedelta(seconds=3)}
        job = Job(
            job_id=str(number), checkpoint="a.pt", options={}, state="done", **times, **fields
        )
        JobFolders(store.files / "jobs").save(job)
    return verdict


def test_a_timeout_old_jobs_and_verdicts_a_crash_and_a_restart(page, db, history, agent):
    with Server(db, "--workers", 1, "--sql-seconds", 0.25) as server:
        sign_in(page, server)
        page.fill("[name=sql]", "SELECT sum(range) FROM range(1000000000000000)")
        page.get_by_role("button", name="Run", exact=True).click()
        expect(page.locator("#sql-error")).to_contain_text("0.25 s")

        page.select_option("[name=verdict]", "fail")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("#run-list tbody tr")).to_have_count(1)
        assert "against out/step-00000001.pt" in page.inner_text("#run-list")
        page.locator("#run-list").get_by_role("link", name="Files").click()
        file = downloaded(page, page.get_by_role("link", name="Verdict file"))
        assert json.loads(file.read_text())["verdict_id"] == history.verdict_id
        assert_usable(page, "run")

        page.get_by_role("link", name="Jobs", exact=True).click()
        expect(page.locator("#jobs tbody tr")).to_have_count(6)
        for told in ("2026-01-01 00:00:00", "after 3 s", "fail", "against out/step-00000001.pt"):
            assert told in page.inner_text("#job-0")
        assert "It scores 1.1" in page.inner_text("#job-1")
        assert_usable(page, "jobs")
        row = page.locator(f"#job-{server.start(agent, episodes=10_000)}")
        expect(row).to_contain_text("running", use_inner_text=True)
        server.process.kill()
        expect(page.locator("#notice")).to_contain_text("The server is down")
        assert "running" not in row.inner_text()
    with Server(db, "--workers", 1, port=urlsplit(server.url).port) as server:
        cancel_all(server)
        page.get_by_role("heading", name="Sign in").wait_for()
        page.goto(f"{server.url}/login#{server.token}")
        page.wait_for_url(f"{server.url}/jobs")
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/login")
        page.evaluate("token => location.hash = token", server.token)  # loads no page
        page.wait_for_url(f"{server.url}/jobs")
        page.goto(f"{server.url}/login")
    page.fill("#token", server.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
