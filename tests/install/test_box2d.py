import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, run_cli


@pytest.mark.parametrize(
    ("python", "machine", "has_wheel"),
    [
        ("3.11", "x86_64", True),
        ("3.13", "AMD64", True),
        ("3.13", "arm64", True),  # macOS
        ("3.13", "aarch64", False),
        ("3.14", "x86_64", False),
    ],
)
def test_box2d_is_required_where_it_has_a_wheel_and_is_an_extra_elsewhere(
    python, machine, has_wheel
):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [required] = (line for line in project["dependencies"] if line.startswith("Box2D"))
    [extra] = project["optional-dependencies"]["box2d"]
    platform = {"python_version": python, "platform_machine": machine}
    applies = [Requirement(line).marker.evaluate(platform) for line in (required, extra)]
    assert applies == [has_wheel, not has_wheel]


def test_a_missing_box2d_names_its_install_command(monkeypatch, tmp_path, db):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    words = ("--env", "LunarLander-v3", "--algo", "dqn", "--steps", 10, "--out", tmp_path / "out")
    result = run_cli("train", *words, "--db", db)
    assert (result.exit_code, 'pip install ".[box2d]"' in result.stderr) == (2, True)
