"""One seed gives one result, however the run is scheduled, stopped or killed."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from evalsvc_trainer.run_folder import RunFolder
from evalsvc_trainer.training import train

from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

ATARI = {"env": "ALE/Breakout-v5", "torso": "small", "games": 2, "batch_size": 4}
NEEDS_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this build of torch has no CUDA"),
]
CASES = [
    {"algo": "rainbow", "replay_size": 60, "max_steps": 12},
    {"algo": "iqn", "env": "LunarLander-v3", "steps": 400, "exploration_hold": 5},
    ATARI | {"algo": "rainbow", "precision": "bf16", "serve": "fire", "life_loss_terminal": True},
    pytest.param(ATARI | {"algo": "rainbow", "device": "cuda"}, marks=NEEDS_CUDA),
]


def hashes(run):
    return [saved.checkpoint_id for saved in run.checkpoints]


def stop_after(step):
    return lambda history, _: history.step >= step


def learning_curve(run):
    return [(point.step, point.updates, point.mean_return, point.loss) for point in run.curve]


@pytest.mark.parametrize("settings", CASES)
def test_a_resumed_run_equals_an_unbroken_one(quick_train, settings):
    unbroken = quick_train(**settings)
    run = quick_train(**settings, watch=stop_after(70))
    assert (run.status, run.steps) == ("interrupted", 80)
    quick_train(run.out, **settings, resume=True, watch=stop_after(150))
    resumed = quick_train(run.out, **settings, resume=True)
    assert (resumed.status, resumed.resumed_from_step) == ("finished", 150)
    assert hashes(resumed) == hashes(unbroken)
    assert learning_curve(resumed) == learning_curve(unbroken)
    assert not (Path(run.out) / "resume.state").exists()


def test_a_run_from_before_a_setting_resumes_without_it(quick_train, db):
    off = {"normalise": False, "layer_norm": False, "averaging_steps": 0, "exploration_hold": 1}
    settings = off | {"env": "MountainCar-v0"}
    run = quick_train(**settings, watch=stop_after(70))
    file = Path(run.out) / "training.json"
    manifest = json.loads(file.read_text())
    for key in off:
        del manifest["settings"][key], manifest["stated"][key]
    file.write_text(json.dumps(manifest))
    with pytest.raises(BadInput, match="layer_norm was False and is now True"):
        train(run.out, db=db, resume=True, layer_norm=True)
    assert hashes(train(run.out, db=db, resume=True)) == hashes(quick_train(**settings))


def test_a_resumed_table_equals_an_unbroken_one(tmp_path, db):
    settings = {"env": "evalsvc/GridWorld-v0", "algo": "double-q-learning", "steps": 500, "db": db}
    train(tmp_path / "a", **settings, watch=stop_after(230))
    resumed = train(tmp_path / "a", db=db, resume=True)
    assert hashes(resumed) == hashes(train(tmp_path / "b", **settings))


@pytest.mark.parametrize("settings", [{"hidden": (12, 12, 12)}, ATARI | {"steps": 100}])
def test_overlap_changes_nothing_and_the_seed_everything(quick_train, settings):
    settings = settings | {"algo": "rainbow", "replay_size": 60, "threads": 1}
    serial = hashes(quick_train(**settings, overlap=False))
    assert hashes(quick_train(**settings, overlap=True)) == serial
    assert not set(hashes(quick_train(**settings, seed=1))) & set(serial)


def test_signals_save_and_a_killed_run_goes_on(quick_train, tiny, tmp_path, db):
    settings = tiny | {"steps": 4000, "checkpoints": 20, "train_every": 16, "hidden": 12}
    folder = RunFolder(tmp_path / "killed")
    command = [sys.executable, "-c", "from evalsvc.cli.main import main; main()", "train"]
    command += [f"--set={key}={value}" for key, value in settings.items()]
    command += ["--out", folder.path, "--db", db, "--resume", "--json"]

    def signalled(kind, at_step):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            while process.poll() is None and not folder.checkpoint(at_step).exists():
                time.sleep(0.002)
            process.send_signal(kind)
            return process.communicate()[0], process.returncode

    output, status = signalled(signal.SIGTERM, 200)
    saved = json.loads(output)
    assert (status, saved["status"]) == (143, "interrupted")
    assert signalled(signal.SIGKILL, saved["steps"] // 200 * 200 + 400)[1] == -signal.SIGKILL
    resumed = quick_train(folder.path, **settings, resume=True)
    assert resumed.resumed_from_step > saved["steps"]
    assert hashes(resumed) == hashes(quick_train(**settings))


def test_a_folder_with_a_run_is_never_overwritten(quick_train):
    run = quick_train(watch=stop_after(120))
    files = {path: path.read_bytes() for path in Path(run.out).iterdir()}
    with pytest.raises(BadInput, match=r"already holds a run\. Add --resume"):
        quick_train(run.out)
    with pytest.raises(BadInput, match="seed was 0 and is now 1"):
        quick_train(run.out, seed=1, resume=True)
    with RunFolder(Path(run.out)).locked(), pytest.raises(BadInput, match="Another process"):
        quick_train(run.out, resume=True)
    assert all(path.read_bytes() == content for path, content in files.items())

    finished = quick_train(run.out, resume=True)
    assert quick_train(run.out, resume=True) == finished


def test_someone_elses_checkpoints_are_left_alone(quick_train, tmp_path):
    (theirs := tmp_path / "step-00000100.pt").write_text("theirs")
    with pytest.raises(BadInput, match=r"already holds a run\. Use another"):
        quick_train(tmp_path, resume=True)
    assert theirs.read_text() == "theirs"


def test_damaged_and_newer_saves_are_refused(quick_train):
    run = quick_train(watch=stop_after(50))
    state = Path(run.out) / "resume.state"
    state.write_bytes(state.read_bytes()[:500])
    with pytest.raises(BadInput, match="damaged"):
        quick_train(run.out, resume=True)
    torch.save({"format_version": 2}, state)
    with pytest.raises(BadInput, match="format version 2"):
        quick_train(run.out, resume=True)


def test_nan_stops_the_run_and_keeps_the_good_checkpoints(quick_train, tmp_path, db):
    with pytest.raises(BadInput, match=r"NaN.*step-00000040.pt"):
        quick_train(tmp_path / "nan", learning_rate=1e30, checkpoints=5)
    (kept,) = (tmp_path / "nan").glob("*.pt")
    assert all(w.isfinite().all() for w in torch.load(kept, weights_only=True)["weights"].values())
    assert Store(db).query("SELECT status FROM training_runs").rows == [("diverged",)]
