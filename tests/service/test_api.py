"""The API of a real server, as a client uses it."""

import hashlib
import io
import json

import duckdb
import pytest
import torch
from PIL import Image

import evalsvc
from evalsvc.service.jobs.folders import JobFolders
from evalsvc.store.evidence import Evidence
from evalsvc.store.store import Store
from tests.service.processes import all_gone, descendants, until
from tests.store import samples
from tests.support import random_checkpoint


def test_an_upload_gives_the_episodes_of_the_python_api(server, run_id, agent, db):
    served = Evidence.parse(server.http.get(f"/api/runs/{run_id[:8]}").text, "the answer").record
    local = evalsvc.evaluate(agent, episodes=4, max_steps=60, seed=3, db=db)
    assert (served.episodes, served.gap) == (local.episodes, local.gap)
    assert served.command == local.command.replace(str(agent), "cartpole.pt")
    listed = server.http.get("/api/runs", params={"path": "CARTPOLE.pt"}).json()["runs"]
    assert run_id in [run["run_id"] for run in listed]


def test_pages_say_that_a_score_was_cut_short(server, run_id):
    for path in ("/", f"/compare?run={run_id}&run={run_id}"):
        assert "cut short" in server.http.get(path).text


def test_evidence_files_are_those_that_the_run_names(server, run_id):
    run = server.http.get(f"/api/runs/{run_id}").json()
    states = server.http.get(f"/api/runs/{run_id}/states.parquet").content
    model = server.http.get(f"/api/runs/{run_id}/model.onnx").content
    assert hashlib.sha256(states).hexdigest() == run["states_sha256"]
    assert hashlib.sha256(model).hexdigest() == run["model"]["sha256"]


@pytest.mark.parametrize("name", ["figure.png?episode=1&step=5", "charts/scores.png"])
def test_figures_are_images(server, run_id, name):
    response = server.http.get(f"/api/runs/{run_id}/{name}")
    assert response.headers["content-type"] == "image/png"
    assert Image.open(io.BytesIO(response.content)).width > 300


def test_bare_weights_need_their_spec_and_a_bad_job_harms_no_other(server, tmp_path):
    weights, spec = tmp_path / "bare.pth", tmp_path / "any name.toml"
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    torch.save(torch.nn.Sequential(*layers).state_dict(), weights)
    spec.write_text('env = "CartPole-v1"\nactivation = "tanh"\ngamma = 0.9\n')
    without, given = server.start(weights), server.start(weights, files={"spec": spec}, episodes=2)
    assert server.finished(without)["state"] == "failed"
    assert "assume=standard" in server.job(without)["message"]
    run = server.http.get(f"/api/runs/{server.finished(given)['run_id']}").json()
    assert run["training"]["gamma"] == 0.9
    assert not list(server.db.parent.glob(f"*.files/jobs/{given}/uploads"))


def test_a_gate_against_a_stored_run(server, run_id, agent):
    fields = {"baseline_run": run_id[:8], "max_drop": "10%", "max_steps": 60, "max_error": 0}
    job = server.finished(server.start(agent, "gates", **fields))
    assert (job["state"], job["outcome"]) == ("done", "fail"), job
    verdict = server.http.get(f"/api/verdicts/{job['verdict_id']}").json()
    assert verdict["baseline"]["run_id"] == run_id
    outcomes = {rule["rule"]: rule["outcome"] for rule in verdict["rules"]}
    assert outcomes == {"max-drop": "pass", "max-error": "fail"}


def test_a_second_try_against_latest_is_refused(server, run_id, agent, tmp_path):
    fields = {"baseline_run": "latest", "max_drop": "10%", "max_steps": 60, "max_error": 0}
    earlier = random_checkpoint(tmp_path / "earlier.pt")
    server.finished(server.start(earlier, episodes=2, max_steps=60))
    job = server.finished(server.start(agent, "gates", **fields))
    assert job["outcome"] == "fail", job
    again = server.post("gates", {"checkpoint": agent}, **fields)
    assert again.status_code == 400
    assert "did not pass" in again.json()["message"]


def test_a_model_is_not_gated_against_its_own_latest_run(server, run_id, tmp_path):
    weak = random_checkpoint(tmp_path / "weak.pt")
    server.finished(server.start(weak, episodes=2, max_steps=60))
    fields = {"baseline_run": "latest", "max_drop": "10%", "max_steps": 60, "episodes": 2}
    job = server.finished(server.start(weak, "gates", **fields))
    assert (job["state"], job["outcome"]) == ("failed", None), job
    assert "against itself" in job["message"]


def test_a_selection_is_that_of_the_python_api(server, agent, db, tmp_path):
    weak = random_checkpoint(tmp_path / "other" / agent.name)
    (broken := tmp_path / "broken.pt").write_text("no checkpoint")
    paths, options = [weak, agent, broken], {"episodes": 4, "max_steps": 60, "epsilon": 0.1}
    job = server.finished(server.start(paths, "selections", **options))
    assert job["candidates"] == ["1/cartpole.pt", "2/cartpole.pt", "3/broken.pt"]
    assert (job["state"], job["checkpoint"]) == ("done", "2/cartpole.pt"), job
    served, local = job["selection"], evalsvc.select(paths, db=db, workers=1, **options)
    assert served["score"] == local.score.model_dump(mode="json")
    assert [one["score_mean"] for one in served["race"]] == [one.score_mean for one in local.race]
    assert list(served["failures"]) == ["3/broken.pt"]
    assert job["progress"]["done"] >= served["episodes_played"] == 2 * 3 + 4 + 4  # past the cap too
    assert server.http.get(f"/api/runs/{job['run_id']}").json()["score"] == served["score"]
    kept = {one.job_id: one for one in JobFolders(Store(server.db).files / "jobs").load()}
    assert kept[job["job_id"]].selection.winner == "2/cartpole.pt"


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("evaluations", {}, "takes one checkpoint"),
        ("gates", {"min_score": 1}, "takes one checkpoint"),
        ("selections", {"min_score": 1}, "min_score does not apply"),
        ("selections", {"episodes": 2501}, "each of 2 checkpoints"),
    ],
)
def test_what_several_checkpoints_cannot_ask_for(server, agent, route, fields, cause):
    response = server.post(route, {"checkpoint": [agent, agent]}, **fields)
    assert response.status_code == 400
    assert cause in response.json()["message"]


def test_progress_a_full_queue_and_cancelling(server, run_id, slow_job):
    checkpoint, fields = slow_job
    jobs = [server.start(checkpoint, **fields) for _ in range(3)]
    refused = server.post("evaluations", {"checkpoint": checkpoint})
    assert refused.status_code == 429
    assert "queue is full" in refused.json()["message"]
    server.playing(jobs[0])
    assert server.job(jobs[0])["progress"]["total"] == 5000
    assert [server.job(job)["state"] for job in jobs] == ["running", "queued", "queued"]
    processes = descendants(server.process)
    for job in reversed(jobs):
        assert server.http.post(f"/api/jobs/{job}/cancel").json()["state"] == "cancelled"
    until(lambda: all_gone(processes))
    assert [server.job(job)["state"] for job in jobs] == ["cancelled"] * 3
    assert server.http.get("/api/runs", params={"path": "slow"}).json()["total"] == 0


def test_runs_of_other_programs_are_listed_filtered_and_paged(server):
    store = Store(server.db)
    for number in (2, 3, 1):
        store.commit(samples.run(number), samples.episodes())

    def scores(**wanted):
        page = server.http.get("/api/runs", params={"path": "out/step", **wanted}).json()
        return page["total"], [run["score_mean"] for run in page["runs"]]

    until(lambda: scores()[0] == 3)
    assert scores(order="score", limit=2) == (3, [3.1, 2.1])
    assert scores(algorithm="Dueling-Double", env="cartpole", offset=2) == (3, [1.1])
    assert scores(algorithm="dueling") == scores(env="Pong") == (0, [])
    store.commit(samples.run(4, stopped_early=True), samples.episodes())
    until(lambda: scores()[0] == 4)
    assert scores(order="score", limit=2) == (3, [3.1, 2.1])


def test_a_held_store_delays_a_result_but_not_the_server(server, run_id, agent):
    listed = server.http.get("/api/runs").json()["total"]
    with until(lambda: try_to_hold(server.db)):
        job = server.finished(server.start(agent, episodes=1, max_steps=20))
        assert job["state"] == "done"
        assert server.http.get("/api/runs").json()["total"] == listed
        assert server.http.get(f"/api/runs/{job['run_id']}").status_code == 200
    until(lambda: server.http.get("/api/runs").json()["total"] == listed + 1)


def try_to_hold(db):
    try:
        return duckdb.connect(db, read_only=True)
    except duckdb.IOException:
        return None


def test_sql(server, run_id):
    answer = server.sql(f"SELECT count(*) AS n, 'nan'::DOUBLE FROM states WHERE run_id='{run_id}'")
    assert answer.json()["columns"][0] == "n"
    assert json.loads(answer.text, parse_constant=pytest.fail)["rows"][0][0] == 4 * 60
    many = server.sql("FROM range(10000000000)").json()
    assert (len(many["rows"]), many["truncated"]) == (10_000, True)


@pytest.mark.parametrize("path", ["runs/ffffffffff", "jobs/none", "verdicts/ffffffffff", "nothing"])
def test_what_is_not_there(server, run_id, path):
    response = server.http.get(f"/api/{path}")
    assert (response.status_code, response.json()["error"]) == (404, "not_found")
