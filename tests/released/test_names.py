"""The commands and the Python names that the first release's manual shows."""

from pkgutil import resolve_name

import pytest

from evalsvc.cli.main import cli

NAMES = [
    "evalsvc:evaluate",
    "evalsvc:gate",
    "evalsvc.api.plot:plot",
    "evalsvc.api.replay:replay",
    "evalsvc.api.report:report",
    "evalsvc.envs.tabular:register",
    "evalsvc.testing:assert_gate",
    "evalsvc_trainer.study:study",
    "evalsvc_trainer.training:train",
]
COMMANDS = "evaluate gate compare verify inspect export sql runs plot replay report watch serve"


@pytest.mark.parametrize("name", NAMES)
def test_the_function_imports(name):
    assert callable(resolve_name(name))


def test_the_commands_remain():
    assert {*COMMANDS.split(), "train", "study"} <= {*cli.list_commands(None)}
