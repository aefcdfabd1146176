"""Where a run trains, and that neither GPU scheduling nor workers change what it learns."""

import numpy as np
import psutil
import pytest
import torch
from evalsvc_trainer.device import choose_device
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.replay import ReplayBuffer
from evalsvc_trainer.episodes import TrainingEpisode
from evalsvc_trainer.games import open_games
from evalsvc_trainer.plan import make_plan

from evalsvc.system.errors import MachineError
from tests.trainer.test_resume import ATARI, NEEDS_CUDA, hashes, stop_after

CUDA = pytest.param("cuda", marks=NEEDS_CUDA)


@pytest.mark.parametrize(
    ("stated", "asked", "saved", "gpu", "device", "reason"),
    [
        ({}, "auto", None, True, "cpu", "4,866 parameters at batch 128 is too small"),
        ({"hidden": (1024, 1024)}, "auto", None, True, "cuda", "large enough"),
        (ATARI, "auto", None, True, "cuda", "convolutions"),
        (ATARI, "auto", None, False, "cpu", "finds no GPU"),
        (ATARI, "auto", "cpu", True, "cpu", "saved there"),
        ({}, "auto", "cuda", True, "cuda", "saved there"),
        ({}, "auto", "cuda", False, "cpu", "began on one"),
        ({}, "cuda", "cpu", True, "cuda", "asked for"),
        (ATARI, "cpu", "cuda", True, "cpu", "asked for"),
    ],
)
def test_the_rule(monkeypatch, stated, asked, saved, gpu, device, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    plan = make_plan({"env": "CartPole-v1", "algo": "dqn", "steps": 10} | stated)
    chosen, why = choose_device(plan, asked, saved)
    assert chosen == device and reason in why


def test_a_resumed_run_stays_on_its_device(quick_train, monkeypatch):
    run = quick_train(device="cpu", watch=stop_after(70))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("evalsvc_trainer.device.LEAST_WORK_FOR_CUDA", 0)
    resumed = quick_train(run.out, resume=True)
    assert resumed.device == "cpu" and "saved there" in resumed.host["device_reason"]


def test_a_run_saved_on_a_gpu_goes_on_without_one(quick_train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        run = quick_train(watch=stop_after(70))
    resumed = quick_train(run.out, resume=True)
    assert resumed.resumed_from_step == 80 and "began on one" in resumed.host["device_reason"]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_only_written_steps_are_replayed(quick_train, monkeypatch, device):
    transitions, replayed = ReplayBuffer.transitions, []

    def checked(replay, slots):
        replayed.append(np.isin(slots, replay.slots(replay.ready())).all())
        return transitions(replay, slots)

    monkeypatch.setattr(ReplayBuffer, "transitions", checked)
    quick_train(device=device, n_step=3, replay_size=60)
    assert replayed and all(replayed)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_workers_change_nothing_even_across_a_resume(quick_train, monkeypatch, device):
    settings = ATARI | {"games": 3, "max_steps": 15, "steps": 120, "device": device}
    monkeypatch.setattr(hardware, "game_workers", lambda *_: 0)
    alone = quick_train(**settings)
    monkeypatch.setattr(hardware, "game_workers", lambda *_: 2)
    run = quick_train(**settings, watch=stop_after(70))
    assert hashes(quick_train(run.out, **settings, resume=True)) == hashes(alone)


def test_a_dead_worker_is_reported():
    protocol = make_plan({"env": "CartPole-v1", "algo": "dqn", "steps": 10}).protocol
    before = set(psutil.Process().children())
    with open_games(protocol, 1, workers=1) as games:
        games(TrainingEpisode.reset, {0: (1,)})
        (launcher,) = set(psutil.Process().children()) - before
        (worker,) = launcher.children()
        worker.kill()
        with pytest.raises(MachineError, match="ended by signal"):
            games(TrainingEpisode.step, {0: (0,)})


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("task", [{}, ATARI | {"serve": "fire"}])
def test_cuda_learns_what_the_cpu_learns(quick_train, device, task):
    """A small replay wraps round, so a frame sent to the GPU early or late would be seen."""
    settings = task | {"algo": "dueling-double", "precision": "fp32", "replay_size": 30}
    settings |= {"max_steps": 15, "n_step": 2, "learning_rate": 1e-4}
    cpu, cuda = (quick_train(**settings, device=name) for name in ("cpu", device))
    for ours, theirs in zip(cuda.curve, cpu.curve, strict=True):
        assert ours.mean_return == theirs.mean_return
        assert (ours.loss, ours.mean_q) == pytest.approx((theirs.loss, theirs.mean_q), rel=5e-3)
