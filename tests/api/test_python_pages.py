import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("page", ["python.md", "papers.md"])
def test_the_examples_run_as_a_script_with_no_guard(page, tmp_path):
    for folder in (tmp_path, tmp_path / "runs" / "dqn" / "seed-0"):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "examples" / "cartpole.pt", folder)
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())
    (tmp_path / "page.py").write_text("\n".join(blocks))
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)
    assert list(tmp_path.glob("*.pdf"))
