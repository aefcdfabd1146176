import csv
import io

import numpy as np
import pytest
from scipy import stats

import evalsvc
from evalsvc.api import report as api
from evalsvc.playback.stored_run import StoredRun
from evalsvc.report import theme
from evalsvc.report.charts import gap_chart, score_chart
from evalsvc.report.series import comparable_groups, estimate, series_charts
from evalsvc.report.wording import unknown_returns
from evalsvc.spec.agent import TrainingFacts
from tests.browser import browser, tab  # noqa: F401
from tests.report.agents import balancer
from tests.support import run_cli, save_checkpoint

SCRIPT = "<script>alert(1)<!--<img src=x onerror=alert(2)>.pt"
FORMULA = "=cmd()"


@pytest.fixture
def opened(lab, tab, tmp_path):  # noqa: F811
    """Opens the report of some runs, and at the end checks that it was silent and offline."""
    output = tmp_path / "report.html"

    def open_report(*runs, options=()):
        ids = [run.run_id for run in runs]
        assert run_cli("report", *ids, "-o", output, "--db", lab.db, *options).exit_code == 0
        tab.page.goto(output.as_uri())
        tab.page.wait_for_selector(".explorer[data-step]")
        assert tab.page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return tab.page

    yield open_report
    assert tab.requests == [output.as_uri()]
    assert tab.errors == []


def assert_shows(page, lab, run, episode, step):
    page.wait_for_selector(f'.explorer[data-episode="{episode}"][data-step="{step}"]')
    row = lab.state(run, episode, step)
    cells = {
        "[data-column=q]": row["q"],
        "[data-column=advantage]": row["advantage"],
        "[data-column=rawAdvantage]": row["raw_advantage"] or [],
        "[data-part=value]": [row["value"]],
        "[data-part=reward]": [row["reward"]],
        "[data-part=realised]": [row["mc_return"]],
    }
    for selector, stored in cells.items():
        shown = page.locator(selector).evaluate_all("all => all.map(c => [c.title, c.textContent])")
        assert [float(exact) for exact, _ in shown] == stored
        assert [float(text) for _, text in shown] == pytest.approx(stored, abs=0.001)
    assert page.inner_text("tr.executed th") == run.action_names[row["action"]]
    assert page.inner_text("tr.greedy th") == run.action_names[np.argmax(row["q"])]


def assert_frame(page, lab, run, episode, step):
    stored = StoredRun(lab.store, run)
    with stored.rerun(stored.timeline(episode)).scene(step) as scenes:
        [scene] = scenes
    pixels = page.locator("[data-part=frame]").evaluate(
        "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.join()"
    )
    shown = np.array(pixels.split(","), np.uint8).reshape(210, 160, 4)
    np.testing.assert_array_equal(shown[..., :3], scene.frame)


def test_the_explorer_shows_the_stores_numbers_beside_the_true_frame(opened, lab, breakout):
    page = opened(breakout, options=("--episode", 0, "--episode", 2))
    assert_shows(page, lab, breakout, 0, 0)
    page.fill("[data-part=slider]", "77")
    assert_shows(page, lab, breakout, 0, 77)
    assert_frame(page, lab, breakout, 0, 77)
    cut_off = "cells => cells.filter(c => c.scrollWidth > c.clientWidth).map(c => c.textContent)"
    assert page.locator(".explorer :is(th, td, dd)").evaluate_all(cut_off) == []

    page.select_option("[data-part=episode]", index=1)
    assert_shows(page, lab, breakout, 2, 0)
    states = lab.store.states(breakout.run_id, 2)
    page.get_by_role("button", name="Largest action gap").click()
    assert_shows(page, lab, breakout, 2, int(states["action_gap"].argmax()))

    box = page.locator("[data-part=trace]").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 30, box["y"] + 50, steps=5)
    page.mouse.up()
    last = breakout.episodes[2].steps - 1
    assert_shows(page, lab, breakout, 2, last)
    page.click("[data-part=back]")
    assert_shows(page, lab, breakout, 2, last - 1)
    page.click("[data-part=play]")
    assert_shows(page, lab, breakout, 2, last)


def test_the_controls_wait_for_the_episode(lab, breakout, tab, tmp_path):  # noqa: F811
    api.report(breakout.run_id, output := tmp_path / "report.html", db=lab.db, episodes=[0])
    tab.page.add_init_script("Response.prototype.arrayBuffer = () => new Promise(() => {})")
    tab.page.goto(output.as_uri())
    tab.page.click("[data-part=trace]")
    assert tab.page.locator(".explorer :is(input, button):enabled").count() == 0
    assert tab.errors == []


def test_a_thinned_episode_still_pairs_each_frame_with_its_numbers(
    opened, lab, breakout, monkeypatch
):
    monkeypatch.setattr(api, "EXPLORER_BYTES", 6000)
    page = opened(breakout, options=("--episode", 1))
    assert "To stay small" in page.inner_text(".explorer")
    page.fill("[data-part=slider]", "61")
    page.wait_for_selector('.explorer:not([data-step="0"])')
    step = int(page.get_attribute(".explorer", "data-step"))
    assert step >= 61
    assert_shows(page, lab, breakout, 1, step)
    assert_frame(page, lab, breakout, 1, step)


def test_the_verdict_and_findings_come_first(opened, lab):
    verdict = evalsvc.gate(lab.save(balancer(120)), db=lab.db, workers=1, episodes=1, max_error=1)
    run = lab.store.run(verdict.run_id)
    text = opened(run).inner_text("main")
    order = [verdict.headline, run.findings[0].message, "Scores and values", "Episode explorer"]
    assert sorted(order, key=text.index) == order


def test_a_run_of_one_episode_with_no_gamma_says_what_it_lacks(opened, lab):
    run = lab.evaluate(lab.save(balancer(sign=-1), training=TrainingFacts()), episodes=1)
    page = opened(run)
    assert "one episode, which can give no interval" in page.inner_text(".verdict")
    assert "Not checked: the bound on values" in page.inner_text(".verdict")
    assert "no return is known" in page.inner_text(".explorer")
    assert run.gap.null_reason in page.inner_text("main")
    assert page.inner_text("[data-part=realised]") == "\N{EN DASH}"


def test_a_checkpoints_name_stays_text(opened, lab, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for step, name in enumerate((SCRIPT, FORMULA)):
        save_checkpoint(tmp_path / name, balancer(5 + step, sign=-1), step=step)
    runs = [lab.evaluate(name, episodes=2) for name in (SCRIPT, FORMULA)]
    page = opened(*runs)
    assert page.locator("h1").nth(1).inner_text() == f"{SCRIPT} on CartPole-v1"
    assert page.locator("script").count() == 3  # two explorers' data, and ours
    assert page.get_by_alt_text("Score and overestimation gap").count() == 1

    query = f"SELECT path FROM run_checkpoints WHERE run_id = '{runs[1].run_id}'"
    _, [cell] = csv.reader(io.StringIO(run_cli("sql", query, "--csv", "--db", lab.db).stdout))
    assert cell == f"'{FORMULA}"

    markdown = tmp_path / "gate.md"
    words = ("--max-error", 1, "--episodes", 1, "--markdown", markdown, "--db", lab.db)
    assert run_cli("gate", SCRIPT, *words).exit_code == 0
    rendered = pytest.importorskip("markdown_it").MarkdownIt().render(markdown.read_text())
    assert "&lt;script&gt;alert(1)" in rendered
    assert "<script" not in rendered
    assert "<img" not in rendered


def test_the_gap_of_a_few_long_episodes_does_not_pass_for_the_mean(healthy):
    gaps = np.array([1.0, 2.0, 40.0])
    stretches = {"step": np.arange(3), "mean": gaps, "low": gaps, "high": gaps}
    with theme.themed():
        [axes] = gap_chart(healthy, stretches | {"episodes": np.array([5, 4, 1])}).axes
    lines = {line.get_label(): line.get_ydata() for line in axes.lines}
    np.testing.assert_array_equal(lines["Mean"], [1, 2, np.nan])
    assert lines["Few episodes"][-1] == 40


def test_scores_stay_visible_beside_a_wide_interval(healthy):
    episodes = [healthy.episodes[0].model_copy(update={"score": score}) for score in (398, 433)]
    figures = {"mean": 415.5, "min": 398, "max": 433, "ci_low": 193, "ci_high": 638}
    score = healthy.score.model_copy(update=figures)
    with theme.themed():
        [axes] = score_chart(healthy.model_copy(update={"episodes": episodes, "score": score})).axes
    [bars] = axes.containers
    assert sum(bar.get_height() for bar in bars) == 2
    assert bars[0].get_width() > np.ptp(axes.get_xlim()) / 100


def test_the_figure_says_where_the_cap_hides_the_return(lab, healthy):
    # With gamma 0.99, the last 459 of CartPole's 500 steps lack over 1% of their return.
    returns = StoredRun(lab.store, healthy).timeline(0).mc_return
    assert "from step 41" in unknown_returns(returns.tolist())


def test_unlike_protocols_never_share_a_chart(healthy, healthy_c51, breakout):
    noisier = healthy.protocol.model_copy(update={"epsilon": 0.1})
    other = healthy.model_copy(update={"protocol": noisier})
    groups = comparable_groups([healthy, breakout, other, healthy_c51])
    assert groups == [[healthy, healthy_c51], [breakout], [other]]


def test_an_algorithms_interval_is_over_distinct_training_runs(healthy):
    def trained(name, mean):
        checkpoint = healthy.checkpoint.model_copy(update={"checkpoint_id": name})
        score = healthy.score.model_copy(update={"mean": mean, "ci_low": mean, "ci_high": mean})
        return healthy.model_copy(update={"checkpoint": checkpoint, "score": score})

    runs = [trained("a", 10), trained("b", 14), trained("c", 30), trained("c", 30)]
    expected = stats.ttest_1samp([10, 14, 30], 0).confidence_interval()
    assert estimate(runs, lambda run: run.score) == pytest.approx((18, 0, expected.high))
    with theme.themed():
        [figure] = series_charts([runs[0], runs[2]])
    assert figure.axes[0].get_ylim() == (0, 40)  # their interval, 20 +- 127, would flatten it


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["latest", "-o", "report.pdf"], ".html"),
        (["latest", "--episode", 10**9], "no episode"),
        (["nonesuch"], "nonesuch"),
        ([], "--all"),
    ],
)
def test_bad_input_names_the_cause(lab, healthy, tmp_path, words, cause):
    result = run_cli("report", "--db", lab.db, "-o", tmp_path / "report.html", *words)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr
