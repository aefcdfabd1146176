"""A stored episode or verdict is used again only where all that made it is the same."""

import random
import shlex
import shutil
from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest

from evalsvc.api.compare import compare
from evalsvc.api.report import every_run, report
from evalsvc.cli.commands import gate as cli_gate
from evalsvc.envs.catalog import describe_env
from evalsvc.envs.protocols import protocol_on
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.reading import play_settings
from evalsvc.evaluation.record import record
from evalsvc.gating.inputs import NAMES, PLACES, read_inputs
from evalsvc.gating.run import gate_command, run_gate
from evalsvc.report.series import comparable_groups
from evalsvc.spec.atari import Pixels
from evalsvc.spec.gate import GateOptions, gate_options
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from tests.gating.agents import GOOD, always, changed, swap_actions
from tests.gating.wage import Wage

RULES = {"max_drop": 1, "score_range": (0, 40), "episodes": 200}


def evaluate(warm, path, amend=None, **options):
    settings = EvaluateOptions(**{"episodes": 40} | options)
    return record(prepare(path, settings, *warm), settings.seeds, warm[0], amend=amend)


def gate(warm, path, **options):
    return run_gate(path, gate_options(None, RULES | options), *warm)


@pytest.fixture
def agents(tmp_path):
    return always(tmp_path / "strong.pt", 0), always(tmp_path / "weak.pt", 1)


@pytest.fixture
def rate(tmp_path):
    (file := tmp_path / "rate.txt").write_text("1")
    return file


@pytest.fixture(params=["code", "data"])
def pay_rise(request, rate):
    """Two factories of one name, and the step that takes the first to the second."""
    if request.param == "code":
        return (lambda: Wage(5.0)), (lambda: Wage(15.0)), lambda: None
    factory = partial(Wage, file=rate)
    return factory, factory, partial(rate.write_text, "3")


def test_a_baseline_is_played_again_once_its_environment_pays_more(warm, agents, pay_rise):
    (strong, weak), (before, after, change) = agents, pay_rise
    run = evaluate(warm, strong, env_factory=before)
    same = gate(warm, weak, baseline=run.run_id, env_factory=before)
    assert (same.outcome, same.baseline.played_again) == ("fail", False)
    assert same.baseline.score_mean == run.score.mean
    change()
    verdict = gate(warm, weak, baseline=run.run_id, env_factory=after)
    assert verdict.candidate.score_mean > run.score.mean
    assert (verdict.outcome, verdict.baseline.played_again) == ("fail", True)
    assert 30 < verdict.baseline.score_mean < 31
    with pytest.raises(BadInput, match="no longer holds"):
        gate(warm, weak, baseline=run.run_id, env_factory=after, sql="SELECT $baseline_run_id > ''")
    with pytest.raises(BadInput, match=r"Name (its|the) checkpoint"):
        compare([run.run_id, weak], env_factory=after, db=warm[0].db, workers=1)


def test_evidence_without_its_model_must_replay_or_is_refused(
    warm, agents, pay_rise, tmp_path, monkeypatch
):
    (strong, weak), (before, after, change) = agents, pay_rise
    run = evaluate(warm, strong, env_factory=before)
    file = shutil.copy(warm[0].evidence / f"{run.run_id}.json", tmp_path)
    elsewhere = Store(tmp_path / "other.duckdb"), warm[1]
    alone = gate(elsewhere, weak, baseline=file, env_factory=before)
    assert (alone.outcome, alone.baseline.run_id) == ("fail", run.run_id)
    change()
    with pytest.raises(BadInput, match=r"cannot be the baseline.*--baseline .*strong"):
        gate(elsewhere, weak, baseline=file, env_factory=after)
    shutil.copy(warm[0].evidence / f"{run.run_id}.parquet", tmp_path)
    with pytest.raises(BadInput, match="no longer give"):
        gate(elsewhere, weak, baseline=file, env_factory=after)
    monkeypatch.chdir(tmp_path)  # Its checkpoint is now at hand.
    assert 30 < gate(elsewhere, weak, baseline=file, env_factory=after).baseline.score_mean < 31


class Bonus(Wage):
    """A file names the seeds that pay more, and another, which is never opened, decides success."""

    def __init__(self, file):
        super().__init__()
        self.lucky, self.wins = file.read_text().split(), file.with_suffix(".wins").exists()

    def reset(self, *, seed=None, options=None):
        self.rate = 15 if str(seed) in self.lucky else 5
        return super().reset(seed=seed)

    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.wins}


def test_a_change_of_data_counts_though_it_misses_the_sample(warm, agents, rate):
    rate.write_text("")
    own, where = {"env_factory": partial(Bonus, rate)}, {"db": warm[0].db, "workers": 1}
    run = evaluate(warm, agents[0], **own)
    verdict = gate(warm, agents[1], baseline=run.run_id, **own)
    sampled = {*run.sample_actions, *warm[0].run(verdict.run_id).sample_actions}
    rate.write_text(" ".join(str(seed) for seed in range(40) if seed not in sampled))
    rules = gate_options(None, RULES | own | {"baseline": run.run_id})
    inputs = read_inputs(agents[1], rules, *warm)
    assert inputs.baseline.outdated and not inputs.gave(verdict, warm[0])
    later = evaluate(warm, agents[1], **own)
    assert len(comparable_groups([run, later])) == 2
    for options in (own, {}):
        with pytest.raises(BadInput, match=r"Name (its|the) checkpoint"):
            compare([run.run_id, later.run_id], **options, **where)


def test_a_figure_of_info_is_not_reused_once_it_has_changed(warm, agents, rate):
    (wins := rate.with_suffix(".wins")).touch()
    rules = {"env_factory": partial(Bonus, rate), "min_info": {"is_success": 0.5}, "episodes": 9}
    verdict = run_gate(agents[0], options := gate_options(None, rules), *warm)
    wins.unlink()
    assert not read_inputs(agents[0], options, *warm).gave(verdict, warm[0])
    assert (verdict.outcome, run_gate(agents[0], options, *warm).outcome) == ("pass", "fail")


def test_a_factorys_run_in_format_1_is_played_again_and_then_stands(warm, agents):
    def as_released(run):
        protocol = run.protocol.model_copy(update={"env_identity": None, "max_steps": 27_000})
        return run.model_copy(update={"format_version": 1, "protocol": protocol})

    def limited():
        return gym.wrappers.TimeLimit(Wage(), 5)

    run = evaluate(warm, agents[0], as_released, env_factory=limited)
    verdict = gate(warm, agents[1], baseline=run.run_id, env_factory=limited)
    assert (verdict.outcome, verdict.baseline.score_mean) == ("fail", run.score.mean)


def test_two_partials_are_two_protocols(warm, agents):
    low, high = partial(Wage, 5.0), partial(Wage, 15.0)
    runs = [evaluate(warm, agents[0], env_factory=one, episodes=2) for one in (low, high, low)]
    assert runs[0].protocol_id == runs[2].protocol_id != runs[1].protocol_id
    with pytest.raises(BadInput, match="env_arguments"):
        compare([run.run_id for run in runs[:2]], db=warm[0].db, workers=1)
    with pytest.raises(BadInput, match="env_arguments"):
        gate(warm, agents[1], baseline=runs[0].run_id, env_factory=high)


def test_the_cache_never_serves_an_id_that_was_registered_again(agents, rate, db, monkeypatch):
    from evalsvc import evaluate

    spec = gym.envs.registration.EnvSpec("Wage-v0", Wage, kwargs={"file": rate})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    play = partial(evaluate, agents[0], env=spec.id, episodes=2, workers=1, db=db)
    first = play()
    rate.write_text("2")
    assert play().score.mean == pytest.approx(first.score.mean + 10)
    monkeypatch.setitem(gym.registry, spec.id, replace(spec, kwargs={"rate": 15}))
    assert play().protocol_id != first.protocol_id


def as_from(changes, *, scoring=None):
    """As another engine would have recorded it, perhaps with other episodes."""

    def amend(run):
        other = {"score": scoring, "trace_sha256": "0" * 64} if scoring else {}
        played = tuple(episode.model_copy(update=other) for episode in run.episodes)
        engine = run.engine.model_copy(update=changes)
        return run.model_copy(update={"engine": engine, "episodes": played})

    return amend


@pytest.mark.parametrize(
    "engine", [{"versions": {"gymnasium": "0.1"}}, {"device_name": "Another"}, {"device": "cuda"}]
)
def test_another_engines_episodes_count_only_if_they_replay(warm, tmp_path, engine):
    broken = changed(tmp_path / "broken.pt", swap_actions)
    options = {"max_steps": 50, "episodes": 20}
    rules = {"max_steps": 50, "score_range": (0, 50), "max_drop": 10}
    low = evaluate(warm, GOOD, as_from(engine, scoring=5), **options)
    verdict = gate(warm, broken, baseline=low.run_id, **rules)
    assert (verdict.outcome, verdict.baseline.score_mean) == ("fail", 50)

    true = evaluate(warm, GOOD, as_from(engine), **options)
    inputs = read_inputs(broken, gate_options(None, rules | {"baseline": true.run_id}), *warm)
    assert inputs.baseline.outdated == ("device" in engine)


# A new option needs a place in one of these three, and a value that is not its default.
DECIDE_EPISODES = {
    **{"env": "CartPole-v1", "env_module": "games", "assume": "sb3"},
    **{"env_kwargs": {"repeat_action_probability": 0.5}},
    **{"spec": "a.toml", "model": "nets:build", "env_factory": "games:make", "protocol": "sticky"},
    **{"epsilon": 0.5, "max_steps": 7, "serve": "sb3", "risk": "cvar:0.5", "noisy": True, "arm": 0},
    **{"action_mask": False, "sample": True, "simulations": 0, "distributions": True},
    **{"gamma": 0.0, "precision": "int8", "device": "cpu"},  # a search discounts
}
DECIDE_VERDICTS = {
    **{"episodes": 3, "seed": 0, "score_range": (-1, 60), "reward_clip": False, "step": 0},
    **{"life_loss_terminal": False, "info": ("won",), "diagnostics": True, "tags": {"a": "b c"}},
    **{"min_score": 0, "baseline": "b.pt", "max_drop": "5%", "alpha": 0.01, "max_error": 0},
    **{"min_agreement": 0, "reference": "c.pt", "golden": "d.json", "max_gap": -1},
    **{"min_info": {"won": 0}, "max_info": {"won": 1}, "max_latency_ms": 9, "max_ram_mb": 9},
    **{"max_vram_mb": 9, "max_model_vram_mb": 9, "sql": ["SELECT true"]},
}
DECIDE_NOTHING = {"db", "evidence", "cluster", "workers", "no_cache", "step_timeout"}


def test_a_recorded_command_gives_every_option_that_decides():
    deciding = DECIDE_EPISODES | DECIDE_VERDICTS
    assert {*deciding, *DECIDE_NOTHING} == GateOptions.model_fields.keys()
    options = gate_options(None, deciding)
    words = shlex.split(gate_command("a.pt", options))[2:]
    context = cli_gate.gate.make_context("gate", words)
    typed = cli_gate.typed_options(context, context.params)
    del typed["checkpoint"]
    again = gate_options(None, typed)
    assert again == options and again.model_fields_set == options.model_fields_set


@pytest.mark.parametrize("name", sorted(DECIDE_EPISODES.keys() & PlaySettings.model_fields.keys()))
def test_each_option_of_play_reaches_the_protocols_id(name, pong):
    def protocol_id(**given):
        own = PlaySettings(env="ALE/Pong-v5", action_mask=True, simulations=5)
        play = play_settings(own, EvaluateOptions(**given))
        env = describe_env(play, Pixels(), None) if name == "env" else pong
        return protocol_on(env, play, Pixels(), None).protocol_id

    assert protocol_id(**{name: DECIDE_EPISODES[name]}) != protocol_id()


@pytest.fixture(scope="module")
def pong():
    return describe_env(PlaySettings(env="ALE/Pong-v5"), Pixels(), None)


def test_no_one_change_of_a_gates_inputs_reuses_its_verdict(warm, tmp_path, rate):
    generator = random.Random(0)
    candidate, baseline, spec = tmp_path / "a.pt", tmp_path / "b.pt", tmp_path / "play.toml"
    reference = tmp_path / "reference.pt"

    def weights(path):
        return lambda: always(path, 0, generator.uniform(1, 9))

    def option(name, draw):
        return lambda: options.update({name: draw()})

    def code():
        return eval(f"lambda: Wage({generator.uniform(5, 6)}, file)", {"Wage": Wage, "file": rate})

    changes = {
        "weights": weights(candidate),
        "baseline": weights(baseline),
        "reference": weights(reference),
        "protocol file": lambda: spec.write_text(f"epsilon = {generator.uniform(0, 0.01)}"),
        "env data": lambda: rate.write_text(str(generator.uniform(1, 2))),
        "env code": option("env_factory", code),
        "sql": option("sql", lambda: f"SELECT {generator.random()} > 0"),
        "score_range": option("score_range", lambda: (0, generator.uniform(40, 50))),
        "seed": option("seed", lambda: generator.randrange(10**6)),
        "episodes": option("episodes", iter(range(2, 9)).__next__),
        **{
            name: option(name, lambda: generator.uniform(0.01, 0.2))
            for name in ("min_score", "max_drop", "alpha", "max_error", "min_agreement", "gamma")
        },
    }
    options = {"baseline": baseline, "reference": reference, "protocol": spec}
    for change in changes.values():
        change()
    verdict = run_gate(candidate, gate_options(None, options), *warm)
    files = {file: file.read_bytes() for file in (candidate, baseline, spec, reference, rate)}
    settings = dict(options)

    def reused(**others):
        return read_inputs(candidate, gate_options(None, options | others), *warm).gave(
            verdict, warm[0]
        )

    for name in generator.sample(list(changes), len(changes)):
        changes[name]()
        assert not reused(), name
        options.update(settings)
        for file, content in files.items():
            file.write_bytes(content)
    # What a name leads to is changed above. Any other option counts as it stands.
    assert PLACES <= DECIDE_NOTHING
    by_content = {"spec", "model", "env_factory", "protocol", "baseline", "reference", "golden"}
    assert by_content == NAMES
    inputs = read_inputs(candidate, gate_options(None, options), *warm)
    for name, value in gate_options(None, DECIDE_EPISODES | DECIDE_VERDICTS):
        other = replace(inputs, options=inputs.options.model_copy(update={name: value}))
        assert name in NAMES | DECIDE_NOTHING or not other.gave(verdict, warm[0]), name
    assert reused(baseline=shutil.copy(baseline, tmp_path / "moved.pt"))


def test_a_run_that_a_gate_stopped_is_in_no_ranking(warm, tmp_path, agents):
    session = Store(tmp_path / "own.duckdb"), warm[1]
    where = {"db": session[0].db, "workers": 1}
    strong, weak = agents
    full = [evaluate(session, path, env_factory=Wage, episodes=5).run_id for path in agents]
    verdict = gate(session, weak, baseline=strong, env_factory=Wage)
    lucky = gate(
        session, always(tmp_path / "lucky.pt", 0, 2), env_factory=Wage, max_drop=None, min_score=1
    )
    stopped = [verdict.run_id, verdict.baseline.run_id, lucky.run_id]
    assert all(session[0].run(run_id).stopped_early for run_id in stopped)
    assert every_run(session[0].db) == [*full, lucky.run_id]

    report([*stopped, *full], tmp_path / "report.html", db=session[0].db, env_factory=Wage)
    assert "strong.pt</a> has the highest mean of 2 runs" in (tmp_path / "report.html").read_text()
    ranking = compare([*full, lucky.run_id], env_factory=Wage, **where)
    assert [entry.run_id for entry in ranking.entries] == full
    groups = compare(groups={"a": [full[0], lucky.run_id], "b": [full[1]]}, **where)
    assert groups.groups[0].run_ids == (full[0],)
    assert lucky.run_id in groups.notes[-1]


def test_latest_is_not_the_candidates_own_evaluation(warm, agents, db):
    (strong, weak), fresh = agents, (Store(db), warm[1])
    evaluate(fresh, strong, env_factory=Wage, episodes=2)
    evaluate(fresh, weak, env_factory=Wage, episodes=2)
    with pytest.raises(BadInput, match="pass against itself"):
        gate(fresh, weak, baseline="latest", env_factory=Wage)


def test_a_stored_run_of_a_wrong_export_is_no_baseline(warm, agents):
    """The first release stored such runs."""

    def far_off(run):
        parity = run.parity.model_copy(update={"max_abs_error": 110.0})
        return run.model_copy(update={"parity": parity, "format_version": 1})

    run = evaluate(warm, agents[1], far_off, env_factory=Wage, episodes=2)
    with pytest.raises(BadInput, match="off by up to 110"):
        gate(warm, agents[0], baseline=run.run_id, env_factory=Wage)
    with pytest.raises(BadInput, match="off by up to 110"):
        compare([run.run_id, agents[0]], env_factory=Wage, db=warm[0].db, workers=1)
