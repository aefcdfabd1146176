import sys

from tests.support import run_cli


def test_a_missing_box2d_names_its_install_command(monkeypatch, tmp_path, db):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    words = ("--env", "LunarLander-v3", "--algo", "dqn", "--steps", 10, "--out", tmp_path / "out")
    result = run_cli("train", *words, "--db", db)
    assert (result.exit_code, 'pip install ".[box2d]"' in result.stderr) == (2, True)
