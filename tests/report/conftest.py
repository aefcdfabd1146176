import itertools

import pytest

import evalsvc
from evalsvc.spec.agent import TrainingFacts
from evalsvc.store.store import Store
from tests.report.agents import balancer, categorical_balancer
from tests.support import FACTS, random_weights, save_checkpoint, small_network

ATARI_FACTS = TrainingFacts(gamma=0.9, reward_clip=True, life_loss_terminal=True)


class Lab:
    """One store that all these tests share."""

    def __init__(self, folder):
        self.folder, self.db = folder, folder / "store.duckdb"
        self.store = Store(self.db)
        self._numbers = itertools.count()

    def save(self, weights, env="CartPole-v1", training=FACTS, name="agent.pt", **settings):
        path = self.folder / str(next(self._numbers)) / name
        return save_checkpoint(path, weights, env, training, **settings)

    def evaluate(self, path, episodes=5, **options):
        return evalsvc.evaluate(path, db=self.db, workers=1, episodes=episodes, **options)

    def state(self, run, episode, step):
        """One row of `states`, by plain SQL."""
        found = self.store.query(
            "FROM states WHERE run_id = $id AND episode = $episode AND step = $step",
            {"id": run.run_id, "episode": episode, "step": step},
        )
        return dict(zip(found.columns, found.rows[0], strict=True))


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="session")
def healthy(lab):
    return lab.evaluate(lab.save(balancer()))


@pytest.fixture(scope="session")
def healthy_c51(lab):
    return lab.evaluate(lab.save(categorical_balancer(v_max=200)))


@pytest.fixture(scope="session")
def breakout(lab):
    """A dueling agent that loses lives. Its checkpoint is gone, so only the store can answer."""
    env = "ALE/Breakout-v5"
    weights = random_weights(small_network(env, dueling=True))
    path = lab.save(weights, env, ATARI_FACTS, serve="fire", epsilon=0.2)
    run = lab.evaluate(path, episodes=3)
    path.unlink()
    return run
