"""docs/claims.md against the committed results, and its intervals against SciPy's t-test."""

import numpy as np
import pytest
from scipy import stats

from evalsvc.store.evidence import read_evidence
from evalsvc.system.files import file_sha256
from scripts.claims import fieller, tables
from tests.support import ROOT


def test_the_page_shows_the_tables_that_the_committed_results_give():
    page = (ROOT / "docs/claims.md").read_text()
    assert [table for table in tables() if f"\n\n{table}\n\n" not in page] == []


def test_the_page_gives_the_score_of_the_breakout_agents_recorded_episodes():
    [run] = map(read_evidence, (ROOT / "evidence/breakout").glob("*.json"))
    assert run.checkpoint.checkpoint_id == file_sha256(ROOT / "evidence/breakout.pt")
    scores = [episode.score for episode in run.episodes]
    low, high = stats.ttest_1samp(scores, 0).confidence_interval()
    shown = f"**{np.mean(scores):.1f} ({low:.1f} to {high:.1f})**"
    assert shown in (ROOT / "docs/claims.md").read_text()


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_a_ratio_interval_ends_where_a_paired_t_test_starts_to_reject(seeds):
    rng = np.random.default_rng(seeds)
    bounded = 0
    for _ in range(30):
        theirs = rng.normal(rng.uniform(-3, 3), 1, seeds)
        ours = rng.normal(2 * theirs, 1)
        ends = fieller(ours, theirs)
        assert (ends is None) == (stats.ttest_1samp(theirs, 0).pvalue >= 0.05)
        if ends:
            bounded += 1
            assert ends[0] < ours.mean() / theirs.mean() < ends[1]
            for end in ends:
                assert stats.ttest_rel(ours, end * theirs).pvalue == pytest.approx(0.05)
    assert 0 < bounded < 30
