"""A real scheduler and workers on loopback, against the same run on local processes."""

import os
import socket
import threading

import numpy as np
import pytest

import evalsvc
from evalsvc.rollout.cluster import connection
from evalsvc.store.store import Store
from tests.evaluation.test_series import InPlay
from tests.service.processes import Cluster, Server, all_gone, descendants, until
from tests.support import random_checkpoint, run_cli

ATARI = {"episodes": 24, "max_steps": 250, "epsilon": 0.05}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.wait_for_workers()


@pytest.fixture
def checkpoint(tmp_path):
    return random_checkpoint(tmp_path / "agent.pt", dueling=True)


def assert_every_bit_is_local(checkpoint, run, db, **options):
    other = db.with_name("local.duckdb")
    local = evalsvc.evaluate(checkpoint, db=other, **options)
    assert run.runtime.episodes_reused == local.runtime.episodes_reused == 0
    assert (run.episodes, run.score, run.gap) == (local.episodes, local.score, local.gap)
    assert (run.engine, run.parity) == (local.engine, local.parity)
    ours, theirs = Store(db).states(run.run_id), Store(other).states(local.run_id)
    assert {"q", "value", "action"} <= ours.keys()
    for name in ours.keys() - {"run_id"}:
        assert np.asarray(ours[name]).tobytes() == np.asarray(theirs[name]).tobytes(), name


def test_two_workers_give_the_local_bits_and_leave_no_process(cluster, checkpoint, db):
    options = {"episodes": 150, "epsilon": 0.1}
    run = evalsvc.evaluate(checkpoint, cluster=cluster.address, db=db, **options)
    assert run.runtime.workers == 2
    assert_every_bit_is_local(checkpoint, run, db, **options)
    assert [descendants(worker) for worker in cluster.workers] == [[], []]


@pytest.mark.long
def test_a_sweep_and_a_gate_run_from_a_scheduler_file(cluster, tmp_path, db):
    paths = [random_checkpoint(tmp_path / f"step-{seed}.pt", seed=seed) for seed in (7, 8)]
    count = InPlay()
    runs = list(evalsvc.evaluate_many(paths, cluster=str(cluster.file), db=db, progress=count))
    assert count.most == 2
    assert_every_bit_is_local(paths[1], runs[1], db)
    verdict = evalsvc.gate(paths[0], min_score=400, seed=1000, cluster=cluster.address, db=db)
    assert verdict.outcome == "fail"
    assert not list(cluster.folder.glob("worker-*/**/*.onnx"))


@pytest.mark.long
def test_a_race_and_an_atari_folder_give_the_local_results(cluster, tmp_path, db):
    paths = [random_checkpoint(tmp_path / f"step-{n}.pt", "ALE/Pong-v5", n) for n in range(3)]
    size, count = {"episodes": 2, "max_steps": 30}, InPlay()
    there = evalsvc.select(paths, cluster=cluster.address, db=db, progress=count, **size)
    here = evalsvc.select(paths, db=db.with_name("here.duckdb"), **size)
    assert there.model_dump(exclude={"run_id"}) == here.model_dump(exclude={"run_id"})
    assert count.most > 1
    runs = list(evalsvc.evaluate_many(paths, cluster=cluster.address, db=db, seed=9, **size))
    assert_every_bit_is_local(paths[1], runs[1], db, seed=9, **size)


def test_a_killed_worker_and_a_late_one_change_no_bit(tmp_path, checkpoint, db):
    orphans, options = [], {"episodes": 400, "epsilon": 0.1}
    with Cluster(tmp_path / "cluster", workers=1) as cluster:
        cluster.wait_for_workers()

        def kill_once(progress):
            if progress.steps and not orphans:
                orphans.extend(descendants(cluster.workers[0]))
                cluster.workers[0].kill()
                cluster.add_worker()

        run = evalsvc.evaluate(
            checkpoint, cluster=cluster.address, db=db, progress=kill_once, **options
        )
    assert orphans
    until(lambda: all_gone(orphans))
    assert_every_bit_is_local(checkpoint, run, db, **options)


@pytest.mark.long
def test_a_late_worker_that_could_give_other_bits_is_left_out(tmp_path, db, caplog):
    checkpoint = random_checkpoint(tmp_path / "agent.pt", "ALE/Breakout-v5")
    with Cluster(tmp_path / "cluster", workers=1) as cluster:
        cluster.wait_for_workers()

        def add_once(progress):
            if len(cluster.workers) == 1:
                cluster.add_worker(PYTHONPATH=other_version(tmp_path))
                cluster.wait_for_workers()

        run = evalsvc.evaluate(
            checkpoint, cluster=cluster.address, db=db, progress=add_once, **ATARI
        )
    assert "is left out" in caplog.text and "ale-py 0.1 against" in caplog.text
    assert_every_bit_is_local(checkpoint, run, db, **ATARI)


@pytest.mark.long
def test_a_server_finds_its_scheduler_file_from_where_it_started(cluster, db, agent, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    with Server(db, "--cluster", cluster.file.name) as server:
        job = server.finished(server.start(agent, episodes=1, max_steps=20))
        assert job["state"] == "done", job
        assert server.http.get("/api/runs/latest").json()["runtime"]["workers"] == 2


@pytest.mark.long
def test_a_lost_scheduler_is_a_machine_error_and_episodes_are_kept(tmp_path, db):
    checkpoint = random_checkpoint(tmp_path / "agent.pt", "ALE/Breakout-v5")
    options = {"episodes": 16, "max_steps": 250, "db": db}
    with Cluster(tmp_path / "cluster", workers=0) as cluster:
        cluster.add_worker("--nanny")  # Dask's default, under which the worker is a daemon

        def kill(progress):
            if progress.episodes_done:
                cluster.scheduler.kill()

        with pytest.raises(evalsvc.MachineError, match="The cluster at"):
            evalsvc.evaluate(
                checkpoint, cluster=cluster.address, progress=kill, **options | {"episodes": 5000}
            )
    assert evalsvc.evaluate(checkpoint, **options).runtime.episodes_reused > 0


def test_a_fault_in_an_episode_is_the_same_message(cluster, checkpoint, db):
    def broken():
        import gymnasium

        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: 1 / 0)

    with pytest.raises(evalsvc.BadInput, match="ZeroDivisionError"):
        evalsvc.evaluate(checkpoint, env_factory=broken, cluster=cluster.address, db=db)
    assert [descendants(worker) for worker in cluster.workers] == [[], []]


def test_a_factory_that_cannot_be_sent_is_not_blamed_on_the_cluster(cluster, checkpoint, db):
    lock = threading.Lock()

    def holds_a_lock():
        import gymnasium

        with lock:
            return gymnasium.make("CartPole-v1")

    with pytest.raises(evalsvc.BadInput, match="MODULE:FACTORY"):
        evalsvc.evaluate(checkpoint, env_factory=holds_a_lock, cluster=cluster.address, db=db)


def other_version(tmp_path):
    other = tmp_path / "site" / "ale_py-0.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: ale-py\nVersion: 0.1\n")
    return os.pathsep.join([str(other.parent), os.environ.get("PYTHONPATH", "")])


def test_another_library_version_is_refused(tmp_path, checkpoint, db):
    with Cluster(tmp_path / "cluster", workers=0) as cluster:
        cluster.add_worker(PYTHONPATH=other_version(tmp_path))
        cluster.wait_for_workers()
        result = run_cli("evaluate", checkpoint, "--cluster", cluster.address, "--db", db)
    assert result.exit_code == 4
    assert "ale-py 0.1 against" in result.stderr
    assert not db.parent.exists()


def test_no_scheduler_is_a_machine_error(checkpoint, db, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        result = run_cli("evaluate", checkpoint, "--cluster", address, "--db", db)
    assert result.exit_code == 4
    assert "No Dask scheduler answered" in result.stderr


@pytest.mark.parametrize("address", ["127.0.0.1:port", " ", "absent.json"])
def test_a_bad_address_is_bad_input(checkpoint, db, address):
    result = run_cli("evaluate", checkpoint, "--cluster", address, "--db", db)
    assert result.exit_code == 2
    assert address in result.stderr


@pytest.mark.cuda
def test_gpu_workers_give_the_local_bits(cluster, tmp_path, db):
    checkpoint = random_checkpoint(tmp_path / "agent.pt", "ALE/Breakout-v5")
    run = evalsvc.evaluate(checkpoint, cluster=cluster.address, db=db, device="cuda", **ATARI)
    assert run.engine.device == "cuda"
    assert_every_bit_is_local(checkpoint, run, db, device="cuda", **ATARI)


def test_a_workers_copy_of_the_users_code_must_be_the_clients(
    cluster, checkpoint, tmp_path, db, monkeypatch
):
    def write(folder, bonus):
        (folder / "bonus.py").write_text(f"BONUS = {bonus}")
        (folder / "paid.py").write_text(
            "import bonus, gymnasium as gym\ndef make():\n    pay = lambda r: r + bonus.BONUS\n"
            "    return gym.wrappers.TransformReward(gym.make('CartPole-v1'), pay)"
        )
        (folder / "rule.py").write_text(f"def act(observation):\n    return int({bonus} > 0)")

    homes = list(cluster.folder.glob("worker-*"))
    for folder in (tmp_path, *homes):
        write(folder, 0)
    monkeypatch.syspath_prepend(tmp_path)
    options = {"env_factory": "paid:make", "episodes": 4, "cluster": cluster.address, "db": db}
    assert (run := evalsvc.evaluate(checkpoint, **options)).score.mean == run.steps / 4
    for folder in homes:
        write(folder, 100)
    with pytest.raises(evalsvc.MachineError, match="has another bonus"):
        evalsvc.evaluate(checkpoint, **options)
    with pytest.raises(evalsvc.MachineError, match="has another rule"):
        evalsvc.evaluate("rule:act", **options | {"env_factory": None, "env": "CartPole-v1"})
