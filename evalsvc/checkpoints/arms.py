"""Which policy of an NGU or Agent57 family is played."""

from dataclasses import replace

from evalsvc.checkpoints.reading import Reading
from evalsvc.spec.agent import Body, Weights
from evalsvc.spec.ngu import NguNetwork
from evalsvc.system.errors import BadInput


def with_arm(body: Body, reading: Reading, in_file: Reading) -> tuple[Body, Reading]:
    """Another arm than the file's own brings its gamma, unless the user gave one."""
    if reading.beta != in_file.beta:
        raise BadInput("beta follows from the arm. Leave it out, and choose an arm with --arm.")
    if reading.arm == in_file.arm:
        return body, reading
    if not (isinstance(body, Weights) and isinstance(body.network, NguNetwork)):
        raise BadInput(
            "it holds one policy, so it has no arm to choose. Leave out --arm, or give the "
            "checkpoint that an ngu or agent57 run wrote."
        )
    network = NguNetwork.checked(dict(body.network) | {"arm": reading.arm}, "--arm")
    facts = network.arm_facts()
    if reading.gamma != in_file.gamma:
        del facts["gamma"]
    return replace(body, network=network), reading.model_copy(update=facts)
