"""Wrong, cut, altered and hostile files get one message, and change nothing."""

import collections
import io
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN
from torch import nn

from evalsvc.api.inspect import inspect
from evalsvc.checkpoints import limits
from evalsvc.system.errors import BadInput
from tests.checkpoints.kit import CARTPOLE, STATES, assert_q, mlp, read, refusal, saved, standard
from tests.support import random_checkpoint, run_cli

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def torch_bytes(thing, **how):
    file = io.BytesIO()
    torch.save(thing, file, **how)
    return file.getvalue()


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {name: archive.read(name) for name in archive.namelist()}


def weights(**changes):
    return mlp(4, 5, 2).state_dict() | changes


BAD_FILES = {
    "is empty": lambda: b"",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "damaged (OSError": lambda: b"\x89HDF\r\n\x1a\n" + bytes(99),
    "pickle of JAX or Keras": lambda: b"\x80\x02cjax._src.array\n_reconstruct_array\n.",
    "no Q-table": lambda: pickle.dumps({"scores": [1.0, 2.0]}),
    "a web page": lambda: b"\n<!DOCTYPE html><html>",
    "not a checkpoint": lambda: b"hello",
    "Unpack it": lambda: zipped({"model.pt": torch_bytes(weights())}),
    "is a replay buffer": lambda: pickle.dumps(collections.deque([(1, 2.0)])),
    "replay buffer, with no": lambda: torch_bytes(
        {"obs": torch.ones(9, 4), "rewards": torch.ones(9)}
    ),
    "no network weights": lambda: torch_bytes(torch.optim.SGD(mlp(4, 2).parameters()).state_dict()),
    "by pickle, not torch.save": lambda: pickle.dumps(weights()),
    "single ndarray": lambda: torch_bytes(torch.ones(3)),
    "TorchScript": lambda: zipped({"a/data.pkl": "", "a/constants.pkl": ""}),
    "torch.export": lambda: zipped({"a/archive_format": "pt2"}),
    "cut short or damaged": lambda: torch_bytes(weights())[:-40],
    "end early": lambda: torch_bytes(weights(), _use_new_zipfile_serialization=False)[:-4],
    "NaN": lambda: torch_bytes(weights(**{"0.bias": torch.full((5,), torch.nan)})),
    "infinite": lambda: torch_bytes(weights(**{"0.bias": torch.full((5,), 1e99, dtype=float)})),
    "has 3 outputs, but CartPole-v1 has 2": lambda: torch_bytes(mlp(4, 5, 3).state_dict()),
    "do not take CartPole-v1's": lambda: torch_bytes(mlp(8, 5, 2).state_dict()),
    "explains weight": lambda: torch_bytes(nn.Conv1d(4, 2, 3).state_dict()),
    "parameters, past the limit": lambda: torch_bytes(
        {"weight": torch.ones(1).expand(10**6, 10**6)}
    ),
    "10,000 modules": lambda: torch_bytes(nn.Sequential(mlp(4, 2), *[nn.Identity()] * 10_000)),
    "nest over": lambda: zipped({"a/data.pkl": b"\x80\x02)" + b"\x85" * 50_000 + b"."}),
    "bzip2": lambda: zipped(unzipped(torch_bytes(weights())), zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_exit_2_with_the_cause_and_the_store_untouched(tmp_path, db, cause):
    (tmp_path / "bad.pt").write_bytes(BAD_FILES[cause]())
    result = run_cli(
        "evaluate",
        tmp_path / "bad.pt",
        "--env",
        CARTPOLE,
        "--assume",
        "standard",
        "--db",
        db,
        "--workers",
        1,
    )
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "bad.pt" in result.stderr
    assert not db.parent.exists()


def test_bare_weights_show_what_was_found_and_the_line_to_paste(tmp_path):
    path = saved(tmp_path, weights(), "my net.pt")
    message = refusal(read, path, env=CARTPOLE)
    assert "0 4>5, 2 5>2" in message
    assert f"evalsvc evaluate '{path}' --env CartPole-v1 --assume standard" in message


def test_a_name_that_is_not_utf8(tmp_path):
    path = random_checkpoint(tmp_path / "a.pt").rename(tmp_path / "\udcff.pt")
    assert b"Rename it" in refusal(read, path).encode()


def test_bad_settings(tmp_path):
    path = saved(tmp_path, weights())
    assert "no such file" in refusal(standard, tmp_path / "missing.pt")
    assert "did you mean 'activation'" in refusal(standard, path, activaton="tanh")
    assert "unknown key 'model'" in refusal(standard, path, model="os:getcwd")
    assert "needs bounds" in refusal(standard, path, scaling="minmax")
    assert "offset has 3 numbers" in refusal(standard, path, offset=[1, 2, 3])
    assert "Use --env LunarLander-v3" in refusal(standard, path, "LunarLander-v2")
    assert "Use one of standard" in refusal(read, path, env=CARTPOLE, assume="usual")


def test_a_file_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100_000)
    members = unzipped(torch_bytes(weights(big=torch.zeros(50_000))))
    (tmp_path / "net.pt").write_bytes(zipped(members, zipfile.ZIP_DEFLATED))
    assert "unpacks to" in refusal(standard, tmp_path / "net.pt")


def test_one_flipped_bit_of_a_weight_is_noticed(tmp_path):
    state = weights()
    data = bytearray(torch_bytes(state))
    data[data.index(state["0.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "net.pt").write_bytes(data)
    assert "damaged" in refusal(standard, tmp_path / "net.pt")


def test_shared_and_circular_references_end_quickly(tmp_path):
    net = mlp(4, 5, 2)
    tree = {"net": net.state_dict()}
    tree["self"] = tree
    assert_q(standard(saved(tmp_path, tree)), STATES, net(torch.tensor(STATES)))
    doubling = [None] * 1000
    for _ in range(60):
        doubling = [doubling, doubling]
    assert "too many" in refusal(standard, saved(tmp_path, tree | {"more": doubling}))


class Trap:
    """Unpickled, it would leave a file behind."""

    def __init__(self, folder):
        self.target = str(folder / "sprung")

    def __reduce__(self):
        return open, (self.target, "w")


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """Also a module that leaves the same file when it is imported."""
    (tmp_path / "trap_module.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    yield Trap(tmp_path)
    assert not (tmp_path / "sprung").exists()
    assert "trap_module" not in sys.modules


def test_the_trap_springs_under_a_plain_unpickler(tmp_path):
    pickle.loads(pickle.dumps(Trap(tmp_path))).close()
    assert (tmp_path / "sprung").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_file_runs_and_imports_nothing(tmp_path, trap, is_zip):
    tree = {"net": weights(), "hook": trap, "named": collections.Counter}
    data = torch_bytes(tree, _use_new_zipfile_serialization=is_zip)

    def renamed(raw):
        return raw.replace(b"collections\nCounter", b"trap_module\nCounter")

    data = zipped({k: renamed(v) for k, v in unzipped(data).items()}) if is_zip else renamed(data)
    assert b"trap_module" in data
    (tmp_path / "net.pt").write_bytes(data)
    assert standard(tmp_path / "net.pt").actions == 2


def test_an_sb3_zip_and_its_folder_run_and_import_nothing(tmp_path, trap):
    model = DQN("MlpPolicy", CARTPOLE, buffer_size=8)
    model.hook = model.observation_space.hook = trap
    model.save(tmp_path / "model.zip")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "args.yml").write_text("env: CartPole-v1\ngym_packages: [trap_module]")
    (folder / "config.yml").write_text("callback: !!python/object/apply:trap_module.f []")
    assert read(tmp_path / "model.zip").actions == 2
    (folder / "vecnormalize.pkl").write_bytes(pickle.dumps(trap))
    assert "not VecNormalize's" in refusal(read, tmp_path / "model.zip")
    (folder / "vecnormalize.pkl").unlink()
    (folder / "args.yml").write_text("env: trap_module:Env-v0")
    assert "would import a module" in refusal(read, tmp_path / "model.zip")


def test_an_env_id_in_a_file_imports_nothing(tmp_path, trap):
    document = torch.load(random_checkpoint(tmp_path / "a.pt")) | {
        "play": {"env": "trap_module:E-v0"}
    }
    assert "would import a module" in refusal(read, saved(tmp_path, document))
    path = saved(tmp_path, weights())
    assert "would import a module" in refusal(read, path, {"env": "trap_module:E-v0"})


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 2)).eval()
    DQN("MlpPolicy", CARTPOLE, buffer_size=8, policy_kwargs={"net_arch": [3]}).save(
        folder / "sb3.zip"
    )
    torch.onnx.export(net, (torch.zeros(1, 4),), folder / "net.onnx", dynamo=False)
    return {
        "native": random_checkpoint(folder / "own.pt", dueling=True).read_bytes(),
        "nested": torch_bytes({"net": net.state_dict(), "best": np.float32(1), "step": 3}),
        "module": torch_bytes(net),
        "legacy": torch_bytes(net.state_dict(), _use_new_zipfile_serialization=False),
        "safetensors": safetensors.torch.save(net.state_dict()),
        "sb3": (folder / "sb3.zip").read_bytes(),
        "onnx": (folder / "net.onnx").read_bytes(),
    }


def altered(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at, size = generator.randrange(len(data) + 1), generator.choice([1, 1, 1, 2, 9])
        data[at : at + size] = generator.randbytes(generator.choice([size, size, size, 0]))
    return bytes(data)


def read_or_refuse(path):
    for call in (standard, lambda path: inspect(path, env=CARTPOLE)):
        try:
            call(path)
        except BadInput as error:
            assert path.name in str(error)
            assert len(str(error)) < 2000


@settings(max_examples=60)
@given(generator=st.randoms(use_true_random=True))
def test_cut_and_altered_files_are_read_or_refused(tmp_path, sound_files, generator):
    path = tmp_path / "file"
    for data in sound_files.values():
        path.write_bytes(data[: generator.randrange(len(data))])
        assert "file" in refusal(read, path, env="Acrobot-v1", assume="standard")
        if data.startswith(b"PK"):  # behind a right checksum, so that the damage is reached
            members = unzipped(data)
            name = next(name for name in members if name.endswith(("data.pkl", "data")))
            path.write_bytes(zipped(members | {name: altered(members[name], generator)}))
            read_or_refuse(path)
        path.write_bytes(altered(data, generator))
        read_or_refuse(path)


@given(st.data())
def test_sb3_data_with_any_field_replaced(tmp_path, sound_files, data):
    members = unzipped(sound_files["sb3"])
    fields = json.loads(members["data"])
    used = ["gamma", "seed", "num_timesteps", "policy_kwargs", "policy_class", "action_space"]
    junk = st.none() | st.floats() | st.text() | st.lists(st.integers()) | st.just({})
    fields[data.draw(st.sampled_from(used))] = data.draw(junk)
    (tmp_path / "file").write_bytes(zipped(members | {"data": json.dumps(fields)}))
    read_or_refuse(tmp_path / "file")
