"""Reads a saved Stable-Baselines3 model as any other zip is read."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.formats.detect import blaming, read_contents
from evalsvc.checkpoints.load import Describe, make_agent, resolve
from evalsvc.checkpoints.reading import Reading, read_spec
from evalsvc.live.model import SavedModel
from evalsvc.spec.agent import Agent
from evalsvc.spec.network import Observation
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.content_hash import content_hash

log = logging.getLogger("evalsvc")


def read_saved_model(saved: SavedModel, options: EvaluateOptions, describe: Describe) -> Agent:
    with blaming(saved.name):
        contents, spec = _contents(saved), Reading.checked(saved.stated, "Its environment")
        spec = spec.under(read_spec(options.spec)) if options.spec else spec
        if saved.own_policy is None or options.model is not None:
            # Of the weights, since the zip also holds the time at which it was saved.
            digest = content_hash([contents.body, contents.stated.digest()])
            return make_agent(contents, Path(saved.name), digest, spec, options, describe)

        from evalsvc.live.own_policy import traced

        contents = replace(contents, odd_activation=None)
        env = resolve(contents, spec, options, describe)[1]
        contents, graph = traced(saved.own_policy, contents, env)
        if env.observation.parts:  # the graph unpacks them
            packed = Observation(shape=env.observation.shape, dtype="float32")
            env = replace(env, observation=packed)
        digest = content_hash([graph, contents.stated.digest()])
        return make_agent(contents, Path(saved.name), digest, spec, options, lambda *_: env)


def _contents(saved: SavedModel) -> Contents:
    with TemporaryDirectory() as folder:
        saved.write(path := Path(folder, "model.zip"))
        log.addFilter(about_others := lambda record: folder not in record.getMessage())
        try:
            return read_contents(saved.archive, path)
        finally:
            log.removeFilter(about_others)
