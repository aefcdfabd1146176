"""The manual's commands are real, its links lead somewhere, and its tutorial runs as written."""

import re
import shlex
import shutil
from dataclasses import replace

import click
import pytest

from evalsvc.cli.main import cli
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.spec.options import EvaluateOptions
from tests.support import ROOT, run_cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return re.findall(r"""^evalsvc (?:"[^"]*"|'[^']*'(?=\s)|[^\n])*""", lines, re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_exist_and_links_resolve(page):
    for line in commands(page):
        words, command = shlex.split(line, comments=True)[1:], cli
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        assert command, line
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        used = {word.partition("=")[0] for word in words if re.match("--[a-z]", word)}
        assert used <= flags | {"--help"}, line
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), (target, anchor)


def test_every_command_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in cli.list_commands(None) if f"evalsvc {name}" not in manual] == []


def test_the_tutorial_runs_as_written(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    tutorial, printed = ROOT / "docs/tutorial.md", ""
    for line in commands(tutorial):
        result = run_cli(*shlex.split(line, comments=True)[1:])
        status = re.search(r"# exit (\d)", line)
        assert result.exit_code == (int(status[1]) if status else 0), line
        printed += result.stdout
    [shown] = blocks(tutorial, "text")
    assert all(line in printed for line in shown.splitlines()[:2])
    assert (tmp_path / "state.png").exists()


def test_the_architecture_pages_policy_plays(warm):
    scope = {"__name__": "worst"}
    exec(blocks(ROOT / "docs/architecture.md", "python")[0], scope)
    best = prepare(ROOT / "examples/cartpole.pt", EvaluateOptions(no_cache=True), *warm)
    policy = scope["POLICY"](best.rollout.signature, best.protocol)
    [episode] = episodes(replace(best, rollout=replace(best.rollout, policy=policy)), [0])
    assert episode.actions.tolist() == episode.q.argmin(axis=1).tolist()
