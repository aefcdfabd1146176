import csv
import io
import re

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import evalsvc
from evalsvc.api import report as api
from evalsvc.playback.run import Playback
from evalsvc.report import theme
from evalsvc.report.charts import gap_chart, score_chart
from evalsvc.report.series import comparable_groups, estimate, series_charts
from evalsvc.report.wording import unknown_returns
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.network import Head
from evalsvc.store.store import Store
from tests.browser import assert_usable, browser, tab  # noqa: F401
from tests.report.agents import balancer, categorical_balancer, holding
from tests.store import samples
from tests.support import random_weights, run_cli, save_checkpoint, small_network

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
    assert set(tab.requests) == {output.as_uri()}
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
    stored = Playback(lab.store, run)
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
    assert_usable(page, "report-atari")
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
    page.keyboard.press("ArrowLeft")
    assert_shows(page, lab, breakout, 2, last - 1)
    page.keyboard.press("ArrowRight")
    page.click("[data-part=back]")
    assert_shows(page, lab, breakout, 2, last - 1)
    page.click("[data-part=play]")
    assert_shows(page, lab, breakout, 2, last)

    page.click("[data-part=play]")
    page.click("[data-part=back]")
    assert page.inner_text("[data-part=play]") == "Play"
    page.get_by_role("button", name="Largest TD error").click()
    step = int(np.nanargmax(np.abs(states["td_error"])))
    key, step = ("ArrowLeft", step - 1) if step else ("ArrowRight", 1)
    page.keyboard.press(key)
    assert_shows(page, lab, breakout, 2, step)

    page.goto("about:blank")
    page.go_back()
    assert_shows(page, lab, breakout, 2, step)
    page.reload()
    assert_shows(page, lab, breakout, 2, step)
    assert page.locator("[data-part=episode] :checked").inner_text().startswith("Episode 2")
    assert page.locator(".explorer :disabled").count() == 0

    page.locator("[data-part=trace]").scroll_into_view_if_needed()
    box, touch = (
        page.locator("[data-part=trace]").bounding_box(),
        page.context.new_cdp_session(page),
    )
    for kind, across in [("Start", 0.5), ("Move", 0.3), ("Move", 0.01), ("End", None)]:
        points = [{"x": box["x"] + box["width"] * across, "y": box["y"] + 50}] if across else []
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    assert_shows(page, lab, breakout, 2, 0)


def test_the_largest_overestimate_is_the_runs(opened, lab):
    run = lab.evaluate(lab.save(balancer(30, direction=np.array([0, 0, 1, 0]))), episodes=8)
    states = lab.store.states(run.run_id)
    excess = states["q"][np.arange(run.steps), states["action"]] - states["mc_return"]
    episode, step = (int(states[name][excess.argmax()]) for name in ("episode", "step"))
    page = opened(run)
    assert page.get_attribute(".explorer", "data-episode") != str(episode)
    page.get_by_role("button", name="Largest overestimate").click()
    assert_shows(page, lab, run, episode, step)


def drawn_bars(page):
    paths = page.locator(".explorer path").evaluate_all("all => all.map(p => p.getAttribute('d'))")
    return np.array([re.findall(r"V-?(\d+)h", path) for path in paths], float)


@pytest.mark.parametrize("kind", ["categorical", pytest.param("quantile", marks=pytest.mark.long)])
def test_each_action_has_its_distribution(opened, lab, kind):
    weights = categorical_balancer(v_max=200)
    if kind == "quantile":
        weights = random_weights(
            small_network(head=Head(kind=kind, taus=(0.1, 0.3, 0.5, 0.7, 0.9)))
        )
    run = lab.evaluate(lab.save(weights), episodes=1, max_steps=12, distributions=True)
    page = opened(run)
    page.fill("[data-part=slider]", "3")
    page.wait_for_selector('.explorer[data-step="3"]')
    every = lab.store.states(run.run_id)["distribution"]
    masses = every[3]
    if kind == "quantile":
        half = np.ptp(every) / 39 / 2
        edges = np.linspace(every.min() - half, every.max() + half, 41)
        masses = np.array([np.histogram(quantiles, edges)[0] for quantiles in every[3]])
    else:
        assert page.inner_text("[data-part=scale]") == "Return, 0 to 200"
        assert_usable(page, "report-c51")
    np.testing.assert_allclose(drawn_bars(page), 255 * masses / masses.max(), atol=0.51)


def test_a_policy_shows_its_probabilities_and_its_mask(opened, lab):
    network = small_network("Taxi-v4", dueling=True, head=Head(kind="policy"))
    path = lab.save(random_weights(network), "Taxi-v4")
    run = lab.evaluate(path, episodes=1, max_steps=4, action_mask=True, sample=True, info="prob")
    page = opened(run)
    shown = page.locator("[data-column=policy]").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(lab.state(run, 0, 0)["policy"], abs=0.001)
    allowed = gym.make("Taxi-v4").reset(seed=0)[1]["action_mask"]
    masked = [name for name, free in zip(run.action_names, allowed, strict=True) if not free]
    assert page.locator("tr.masked th").all_inner_texts() == masked != []
    assert page.locator("[data-column=q]").count() == 0
    assert "info had prob = 1" in page.inner_text(".explorer")
    assert page.locator(".tile", has_text="info: prob").locator("strong").inner_text() == "1"
    assert_usable(page, "report-policy")


def test_a_failed_gate_is_one_statement_with_a_next_step(opened, lab):
    options = {"db": lab.db, "workers": 1, "episodes": 1, "max_steps": 20}
    verdict = evalsvc.gate(lab.save(balancer(5)), max_error=0, **options)
    run = lab.store.run(verdict.run_id)
    assert (verdict.outcome, run.findings) == ("fail", ())
    page = opened(run)
    assert "Next: Do not ship" in page.inner_text(".gate")
    assert "no fault" not in page.inner_text("main")
    assert page.locator(".card.good").count() == 0
    assert page.get_by_role("button", name="Largest overestimate").count() == 0
    assert_usable(page, "report-gate")


@pytest.mark.long
def test_the_best_of_twenty_runs_is_marked_linked_and_shown(tab, db, tmp_path):  # noqa: F811
    runs = [samples.run(number, run_id=f"{number:016x}") for number in range(1, 21)]
    best = runs[18] = runs[18].model_copy(update={"score": samples.run(50).score})
    for run in runs:
        Store(db).commit(run, samples.episodes())
    assert run_cli("report", "--all", "-o", tmp_path / "all.html", "--db", db).exit_code == 0
    page = tab.page
    page.goto((tmp_path / "all.html").as_uri())
    first = page.locator("[aria-label='All runs'] tbody tr").first
    assert first.locator(".badge.good").inner_text() == "best"
    first.get_by_role("link", name=best.run_id).click()
    assert best.checkpoint.path.endswith(page.inner_text(":target").split()[0])
    headings = page.locator("h1, h2, main > h3").all_inner_texts()
    assert len(set(headings)) == len(headings)

    assert_usable(page, "report-many")
    page.set_viewport_size({"width": 390, "height": 900})
    page.wait_for_function("() => document.images[0].naturalWidth < 800")
    scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
    assert min(scales) * theme.DPI / 72 * 9.5 > 9.5  # pixels, for a chart's 9.5-point text


@pytest.mark.long
def test_an_agent_that_only_waits_is_told_that_it_never_serves(opened, lab):
    env = "ALE/Breakout-v5"
    page = opened(lab.evaluate(lab.save(holding(0, env), env), episodes=2, max_steps=300))
    text = page.inner_text("main")
    assert "it never serves" in text and "--serve fire" in text
    for wrong in ("If it never", "Dead units", "uses its seed", "Add variety"):
        assert wrong not in text


@pytest.mark.long
def test_the_controls_wait_for_the_episode(lab, breakout, tab, tmp_path):  # noqa: F811
    api.report(breakout.run_id, output := tmp_path / "report.html", db=lab.db, episodes=[0])
    tab.page.add_init_script("Response.prototype.arrayBuffer = () => new Promise(() => {})")
    tab.page.goto(output.as_uri())
    tab.page.click("[data-part=trace]")
    assert tab.page.locator(".explorer :is(input, button):enabled").count() == 0
    assert tab.errors == []


@pytest.mark.long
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


@pytest.mark.long
def test_the_verdict_and_findings_come_first(opened, lab):
    verdict = evalsvc.gate(lab.save(balancer(120)), db=lab.db, workers=1, episodes=1, max_error=1)
    run = lab.store.run(verdict.run_id)
    text = opened(run).inner_text("main")
    order = [verdict.headline, run.findings[0].message, "Scores and values", "Episode explorer"]
    assert sorted(order, key=text.index) == order


@pytest.mark.long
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
    assert page.inner_text(f"#run-{runs[0].run_id}").startswith(f"{SCRIPT} on CartPole-v1")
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
    returns = Playback(lab.store, healthy).timeline(0).mc_return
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
