"""Write a checkpoint as an ONNX file that carries its protocol."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evalsvc.evaluation.numerics import check_export
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import Source
from evalsvc.evaluation.reading import protocol_and_env, read_agent
from evalsvc.export.model import ExportedModel, export_model, with_metadata
from evalsvc.rollout.open_pool import open_pool
from evalsvc.spec.agent import Agent, UserModule
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

CHECKED_EPISODES = 2


def export(checkpoint: Path, output: Path, **options: Any) -> None:
    """No store is touched. A traced module or a lower precision plays a little, to be checked."""
    settings = EvaluateOptions.checked(options, "Options")
    if output.is_dir() or output.resolve() == checkpoint.resolve():
        raise BadInput(f"Cannot write over {output}. Name a new file with -o FILE.onnx.")
    agent, protocol, _, model = exported(checkpoint, settings)
    with writing_to(output), atomic_path(output) as partial:
        partial.write_bytes(with_metadata(model, agent, protocol))


def exported(
    source: Source, settings: EvaluateOptions
) -> tuple[Agent, Protocol, EnvInfo, ExportedModel]:
    agent = read_agent(source, settings)
    protocol, env = protocol_and_env(agent, settings)
    model = export_model(agent, protocol)
    if settings.precision != "fp32" or isinstance(agent.body, UserModule):
        settings = settings.model_copy(update={"episodes": CHECKED_EPISODES, "device": "cpu"})
        with TemporaryDirectory() as scratch, open_pool(settings) as pool:
            prepared = prepare(agent, settings, Store(Path(scratch, "scratch.duckdb")), pool)
            check_export(prepared, settings.seeds)
            model = ExportedModel(prepared.rollout.model.read_bytes())
    return agent, protocol, env, model
