"""A checkpoint, to be asked about one's own states."""

from typing import Any

from evalsvc.api.export import exported
from evalsvc.checkpoints.hub import fetched
from evalsvc.live.model import from_live_objects
from evalsvc.live.predictor import Predictor
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput


def load(path: Any, **options: Any) -> Predictor:
    """`path` and the options are those of `evalsvc.evaluate`. No store is touched."""
    source, options = from_live_objects(path, options)
    settings = EvaluateOptions.checked(options, "Options")
    if settings.device == "cuda":
        raise BadInput("predict runs on the CPU. Leave out device.")
    return Predictor(*exported(fetched(source), settings))
