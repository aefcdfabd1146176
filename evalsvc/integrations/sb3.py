"""Stable-Baselines3's `EvalCallback`, in the background and stored."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from stable_baselines3.common.logger import Logger

from evalsvc.api.notebook.evaluated_run import EvaluatedRun
from evalsvc.integrations.background import BackgroundEvaluator
from evalsvc.live.env import is_live_env
from evalsvc.live.model import SavedModel, save_model, with_live_env
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

SB3_NAMES = {
    "score_mean": "mean_reward",
    "episode_steps_mean": "mean_ep_length",
    "info/is_success": "success_rate",
}
LOGGED = ("score_ci_", "overestimation_gap", "gap_ci_", "episodes_cut_short", "info/", *SB3_NAMES)


class EvalCallback(EventCallback):
    """Takes the arguments of SB3's own, and by keyword the options of `evalsvc.evaluate`.

    `eval_env` is an environment, an id or a factory; by default, the training environment.
    It is copied, and never stepped. A result is logged when it arrives, at the step of its model.
    """

    def __init__(
        self,
        eval_env: Any = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: str | Path | None = None,
        best_model_save_path: str | Path | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        if render:
            raise BadInput("Evaluation runs unseen. For a video, call replay() on one of `runs`.")
        self.callback_on_new_best, self.eval_freq = callback_on_new_best, eval_freq
        self.log_path, self.best_model_save_path = log_path, best_model_save_path
        if callback_on_new_best:
            callback_on_new_best.parent = self
        self.runs: list[EvaluatedRun] = []
        self.best_run: EvaluatedRun | None = None
        self.best_mean_reward = self.last_mean_reward = -np.inf
        self._close: Callable[[], object] = lambda: None
        env = "env_factory" if callable(eval_env) and not is_live_env(eval_env) else "env"
        self._given = {
            env: eval_env,
            "episodes": n_eval_episodes,
            "sample": None if deterministic else True,
        } | options

    def _init_callback(self) -> None:
        if self.callback_on_new_best:
            self.callback_on_new_best.init_callback(self.model)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        if self.callback:
            self.callback.update_locals(locals_)

    def _on_training_start(self) -> None:
        given, self._rules = with_live_env(self.model, self._given)
        self._options = EvaluateOptions.checked(given, "EvalCallback")
        self._close()  # that of a `learn` which an error ended
        self._evaluator = BackgroundEvaluator(self._options, save_model(self.model, self._rules))
        self._close = weakref.finalize(self, self._evaluator.close)

    def _on_step(self) -> bool:
        if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0:
            self._evaluator.submit(save_model(self.model, self._rules), self.num_timesteps)
        return self._collect(wait=False)

    def _on_training_end(self) -> None:
        self._collect(wait=True)
        self._close()

    def _collect(self, *, wait: bool) -> bool:
        """False once a callback has asked training to stop."""
        go_on = True
        try:
            for run, model in self._evaluator.results(wait=wait):
                evaluated = EvaluatedRun.of(run, self._options.db, self._options.env_factory)
                go_on &= self._on_result(evaluated, model)
        except BaseException:
            self._close()
            raise
        return go_on

    def _on_result(self, run: EvaluatedRun, model: SavedModel) -> bool:
        self.runs.append(run)
        self.last_mean_reward, go_on = run.score.mean, True
        self._log(run)
        if run.score.mean > self.best_mean_reward:
            self.best_run, self.best_mean_reward = run, run.score.mean
            if self.best_model_save_path is not None:
                model.write(Path(self.best_model_save_path, "best_model.zip"))
            if self.callback_on_new_best:
                go_on = self.callback_on_new_best.on_step()
        return go_on and self._on_event()

    def _log(self, run: EvaluatedRun) -> None:
        step = run.checkpoint.train_steps or 0
        if self.verbose:
            print(f"Step {step:,} scores {run.summary()['Score']}")
        # A logger of its own, or what training has recorded since would be written at this step.
        logger = Logger(self.logger.dir, self.logger.output_formats)
        logger.set_level(self.logger.level)
        for name, value in run.metrics().items():
            if name.startswith(LOGGED):
                logger.record(f"eval/{SB3_NAMES.get(name, name)}", value)
        logger.record("time/total_timesteps", step, exclude="tensorboard")
        logger.dump(step)
        if self.log_path is not None:
            path = Path(self.log_path, "evaluations.npz")
            with atomic_path(path, durable=False) as partial, partial.open("wb") as file:
                np.savez(
                    file,
                    timesteps=[one.checkpoint.train_steps or 0 for one in self.runs],
                    results=[[e.score for e in one.episodes] for one in self.runs],
                    ep_lengths=[[e.steps for e in one.episodes] for one in self.runs],
                )
