"""Folders stay small, a class's name is used once, and child processes start in one place."""

import ast
import re
from collections import Counter

from tests.support import ROOT

SOURCES = {
    path.relative_to(ROOT): path.read_text()
    for package in ("evalsvc", "trainer")
    for path in (ROOT / package).rglob("*.py")
}
STARTS_A_PROCESS = re.compile(
    r"import subprocess|from subprocess|import multiprocessing|from multiprocessing import"
    r"|ProcessPoolExecutor|os\.(fork|system|popen|posix_spawn)\b"
)


def test_no_folder_has_over_18_modules():
    sizes = Counter(path.parent for path in SOURCES)
    assert {folder: size for folder, size in sizes.items() if size > 18} == {}


def test_no_two_classes_share_a_name():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_one_module_starts_child_processes():
    starters = [str(path) for path, text in SOURCES.items() if STARTS_A_PROCESS.search(text)]
    assert starters == ["evalsvc/system/child_process.py"]
