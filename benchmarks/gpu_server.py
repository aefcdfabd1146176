"""What the GPU server costs for each Atari state, with a model that costs nothing. Needs no GPU."""

import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from evalsvc.agents.kinds import make_policy
from evalsvc.envs.protocols import resolve_protocol
from evalsvc.export.builder import Builder
from evalsvc.export.proto import TensorProto
from evalsvc.rollout.gpu_server import GROUPS
from evalsvc.rollout.local import LocalPool
from evalsvc.rollout.pool import GPU_ATARI_BATCH, Rollout
from evalsvc.rollout.worker import Worker
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings

SHAPE, ACTIONS, ROUNDS = (4, 84, 84), 6, 5
GAMES = GPU_ATARI_BATCH // GROUPS


def null_model() -> Builder:
    graph = Builder()
    frames = graph.reshape(graph.input("observation", "uint8", SHAPE), int(np.prod(SHAPE)))
    q = graph.op("Cast", graph.columns(frames, 0, ACTIONS), to=TensorProto.FLOAT)
    graph.output("q", q, (ACTIONS,))
    graph.output("value", graph.columns(q, 0, 1), (1,))
    return graph


def seconds_of(rollout: Rollout, calls: int, worker: Worker) -> float:
    """A worker's two groups take turns, as in play, but step no game."""
    model, states = worker.model(rollout), [np.ones(SHAPE, np.uint8) for _ in range(GAMES)]

    async def group() -> None:
        while True:
            await model.run({"observation": np.array(states)})

    groups = [group() for _ in range(GROUPS)]
    start = time.perf_counter()
    for _ in range(calls):
        for one in groups:
            one.send(None)
    for one in groups:
        one.close()
    return time.perf_counter() - start


def microseconds_a_state(workers: int, calls: int = 2000) -> float:
    """Wall time over all the workers' states, with both ends of the link; the median of rounds."""
    model, protocol = null_model(), resolve_protocol(PlaySettings(env="ALE/Pong-v5"), Pixels())
    with tempfile.TemporaryDirectory() as folder, LocalPool(workers, None, CPU_PROVIDER) as pool:
        (path := Path(folder, "null.onnx")).write_bytes(model.serialize())
        policy = make_policy(model.signature(), protocol)
        rollout = Rollout(
            model=path, precision="fp32", policy=policy, env_factory=None, step_timeout=60
        )
        each = [partial(seconds_of, rollout, calls)] * workers
        seconds = statistics.median(max(pool.each(each, 60)) for _ in range(ROUNDS))
    return 1e6 * seconds / (workers * calls * GROUPS * GAMES)


if __name__ == "__main__":
    print(json.dumps({f"{n} workers": round(microseconds_a_state(n), 1) for n in (1, 2)}))
