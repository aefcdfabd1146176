"""The figure of one state: the frame, V, and either raw and centred A with Q, or the policy."""

import textwrap
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from evalsvc.report import theme
from evalsvc.report.rows import decimals, draw_bars, print_column, set_rows, shorten, shown_actions
from evalsvc.report.scene_panel import draw_scene, scene_width
from evalsvc.report.theme import BLUE, GREEN, INK, MUTED, ORANGE, PALE, RED
from evalsvc.report.wording import number, return_unit, unknown_returns
from evalsvc.spec.results.belief import Belief, ReturnDistributions, Saliency, Scene, Timeline
from evalsvc.spec.results.run import Run

HEADER_INCHES, VALUE_INCHES = 0.75, 2.3


def state_figure(
    run: Run,
    timeline: Timeline,
    belief: Belief,
    scene: Scene,
    saliency: Saliency | None,
    kind: str,
    column: bool = False,
) -> bytes:
    """As PNG, SVG or PDF. With `column`, it is as wide as one column of a paper."""
    draw = _compose_column if column else compose
    with theme.themed(theme.FOR_A_COLUMN if column else None):
        return theme.encode(draw(run, timeline, belief, scene, saliency), kind)


def compose(
    run: Run, timeline: Timeline, belief: Belief, scene: Scene, saliency: Saliency | None
) -> Figure:
    actions = _shown(belief)
    rows_inches = max(0.27 * len(actions) + 0.9, 3.0 if belief.distributions else 2.6)
    tall = len(actions) > 12
    widths = scene_width(scene, saliency, tall=tall), 9.6 if belief.distributions else 8.8
    heights = HEADER_INCHES, VALUE_INCHES, rows_inches
    figure = theme.new_figure(sum(widths), sum(heights))
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.07)  # type: ignore[union-attr, call-arg]
    grid = figure.add_gridspec(3, 2, width_ratios=widths, height_ratios=heights)
    _draw_header(figure.add_subfigure(grid[0, :]), run, belief)
    draw_scene(figure.add_subfigure(grid[1:, 0]), scene, saliency, run.protocol, tall=tall)
    value = figure.add_subfigure(grid[1, 1]).subplots()
    draw_value_trace(value, run, timeline)
    _mark_state(value, belief)
    panel = figure.add_subfigure(grid[2, 1])
    if belief.q:
        _draw_actions(panel, belief, belief.q, actions)
    elif belief.policy:
        _draw_policy(panel.subplots(), belief, belief.policy, actions)
    return figure


def _compose_column(
    run: Run, timeline: Timeline, belief: Belief, scene: Scene, saliency: Saliency | None
) -> Figure:
    """The scene, V, and Q or the policy, one above the other."""
    actions = _shown(belief)
    heights = 3.0, 1.7, 0.17 * len(actions) + 0.7
    figure = theme.new_figure(theme.COLUMN_INCHES, sum(heights))
    grid = figure.add_gridspec(3, height_ratios=heights)
    top, middle, bottom = (figure.add_subfigure(grid[row]) for row in range(3))
    draw_scene(top, scene, saliency, run.protocol, tall=False)
    for axes in figure.axes if saliency else ():  # side by side, with each bar's number printed
        axes.set(title=axes.get_title("left").replace(" ", "\n", 1), xlabel="", xticks=[])
        for bar in axes.get_children():
            if isinstance(bar, Axes):  # a map's colour bar
                bar.set_xlabel(textwrap.fill(bar.get_xlabel(), 18))
    draw_value_trace(value := middle.subplots(), run, timeline)
    _mark_state(value, belief)
    value.set_title(value.get_title("left"), pad=15)  # above the legend
    if belief.q:
        _draw_actions(bottom, belief, belief.q, actions, only_q=True)
    elif belief.policy:
        _draw_policy(bottom.subplots(), belief, belief.policy, actions)
    return figure


def _shown(belief: Belief) -> list[int]:
    preference = np.array(belief.q or belief.policy)
    preference[[belief.action, belief.greedy_action]] = np.inf
    return shown_actions(preference)


def draw_value_trace(axes: Axes, run: Run, timeline: Timeline) -> None:
    """V along the episode, against the return that really followed."""
    lines = [("V, as predicted", timeline.value, BLUE, 3)]
    if np.isfinite(timeline.mc_return).any():
        lines.append(("Realised return", timeline.mc_return, GREEN, 2))  # type: ignore[arg-type]
    for label, values, colour, layer in lines:
        dot = "o" if timeline.steps < 30 else None
        axes.plot(values, color=colour, label=label, lw=1, marker=dot, ms=3, zorder=layer)
    if (lost := np.flatnonzero(timeline.life_lost)).size:
        sns.rugplot(x=lost, ax=axes, color=RED, height=0.08, linewidth=1.5, expand_margins=False)
        axes.plot([], "|", color=RED, mew=1.5, label="Life lost")
    axes.set(xlabel=f"Step{unknown_returns(timeline.mc_return.tolist())}")
    axes.set_ylabel(textwrap.fill(return_unit(run.training), 17))
    axes.margins(x=0.01, y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5], min_n_ticks=1))
    theme.legend_above(axes)


def _draw_header(header: SubFigure, run: Run, belief: Belief) -> None:
    names = belief.action_names
    title = f"{shorten(run.protocol.env_id, 40)}, episode {belief.episode}, step {belief.step:,}"
    facts = [
        shorten(PurePath(run.checkpoint.path).name, 40),
        f"executed {shorten(names[belief.action], 24)}",
        f"reward {number(belief.reward)}",
        *([] if belief.mc_return is None else [f"realised return {number(belief.mc_return)}"]),
    ]
    if belief.rebuild_error is not None:
        facts.append(f"rebuild error max |V + A \N{MINUS SIGN} Q| = {belief.rebuild_error:.2g}")
    title += f": {belief.chosen_as}" if belief.chosen_as else ""
    header.text(0.008, 0.58, title, size=14, weight="bold")
    header.text(0.008, 0.22, "  \N{MIDDLE DOT}  ".join(facts), color=MUTED)


def _mark_state(axes: Axes, belief: Belief) -> None:
    derived = " (mean of Q)" if belief.value_derived else ""
    if belief.value is None:
        axes.set_title("The agent predicts no V")
    else:
        shown = f"{belief.value:.{decimals(belief.q)}f}" if belief.q else number(belief.value)
        axes.set_title(f"State value V = {shown}{derived}")
    axes.axvline(belief.step, color=INK, linewidth=0.9, linestyle=(0, (3, 2)), zorder=4)
    for value, colour in ((belief.mc_return, GREEN), (belief.value, BLUE)):
        if value is not None:
            axes.plot(belief.step, value, "o", color=colour, mec="white", mew=1.4, ms=8, zorder=5)


def _some(actions: list[int], belief: Belief) -> str:
    shown, every = len(actions), len(belief.action_names)
    return f", best {shown} of {every}" if shown < every else ""


def _names(belief: Belief, actions: list[int]) -> list[str]:
    names, mask = belief.action_names, belief.mask
    return [names[one] + " (masked)" * bool(mask and not mask[one]) for one in actions]


def _draw_policy(axes: Axes, belief: Belief, policy: Sequence[float], actions: list[int]) -> None:
    likeliest, shown = actions.index(belief.greedy_action), [policy[one] for one in actions]
    draw_bars(axes, shown, [ORANGE if at == likeliest else BLUE for at in range(len(shown))])
    set_rows(axes, len(actions), _names(belief, actions), likeliest)
    notes = [" likeliest" if at == likeliest else " " * 10 for at in range(len(shown))]
    print_column(axes, [f"{p:.1%}{note}" for p, note in zip(shown, notes, strict=True)], likeliest)
    axes.set(title=f"Policy{_some(actions, belief)}", xlabel="Probability", xlim=(0, 1))


def _draw_actions(
    panel: SubFigure,
    belief: Belief,
    q: Sequence[float],
    actions: list[int],
    *,
    only_q: bool = False,
) -> None:
    greedy, places = actions.index(belief.greedy_action), decimals(q)
    columns = [
        ("Centred advantage", "A = Q \N{MINUS SIGN} V", belief.advantage or (), 0.0),
        (f"Action value Q{_some(actions, belief)}", "Q (bars start at V)", q, belief.value or 0.0),
    ]
    if belief.raw_advantage:
        columns.insert(0, ("Raw advantage", "A, before centring", belief.raw_advantage, 0.0))
    columns, returns = (columns[-1:], None) if only_q else (columns, belief.distributions)
    widths = [1.0] * len(columns) + [2.0] * bool(returns)
    row = panel.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0]
    names = _names(belief, actions)
    for axes, (title, label, values, start) in zip(row, columns, strict=False):
        is_q, shown = values is q, [values[action] for action in actions]
        colours = [ORANGE if at == greedy else BLUE if is_q else PALE for at in range(len(shown))]
        draw_bars(axes, shown, colours, start)
        set_rows(axes, len(actions), names if axes is row[0] else (), greedy)
        texts = [f"{value:{'' if is_q else '+'}z.{places}f}" for value in shown]
        if is_q:
            texts = [
                text + (" greedy" if at == greedy else " " * 7) for at, text in enumerate(texts)
            ]
        print_column(axes, texts, greedy)
        axes.set(title=title, xlabel=label)
    if returns:
        _draw_distributions(row[-1], q, returns, actions, greedy)


def _draw_distributions(
    axes: Axes, q: Sequence[float], returns: ReturnDistributions, actions: list[int], greedy: int
) -> None:
    values = np.array(returns.values)[actions]
    if returns.kind == "categorical":
        atoms, masses = np.array(returns.levels), values
    else:
        edges = np.histogram_bin_edges(values, min(max(values.shape[1], 10), 40))
        atoms = (edges[1:] + edges[:-1]) / 2
        masses = np.array([np.histogram(row, edges)[0] / len(row) for row in values])
    half = (np.diff(atoms).min() if len(atoms) > 1 else 1.0) / 2
    for row, mass in enumerate(masses):
        floor, colour = row + 0.3, ORANGE if row == greedy else PALE
        tops = floor - 0.72 * mass / masses.max()
        axes.stairs(
            tops, [*atoms - half, atoms[-1] + half], baseline=floor, fill=True, color=colour
        )
        axes.axhline(floor, color="#c4cbd4", linewidth=0.6)
    floors, cvar = np.arange(len(actions)) + 0.3, [returns.cvar[action] for action in actions]
    axes.plot([q[action] for action in actions], floors, "o", color=INK, ms=5, label="Mean")
    axes.plot(cvar, floors, "^", color=RED, ms=6, label=f"CVaR {returns.cvar_alpha:.0%}")
    set_rows(axes, len(actions), marked=greedy)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    print_column(axes, [f"CVaR {value:.{decimals(cvar)}f}" for value in cvar], greedy)
    axes.set(title="Distribution", xlabel=f"Return (tallest bar: probability {masses.max():.2f})")
    theme.legend_above(axes)
