"""Recognises the IMPALA network (Espeholt et al. 2018), whose pools and skips have no weights."""

import re

from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import USE_MODEL, FoundLayer
from evalsvc.checkpoints.structure.names import is_under, parent_of
from evalsvc.system.errors import BadInput

STAGE = 5
"""A convolution with a max pool, then two residual blocks of two convolutions."""
POOL = (3, 2, 1)


def mark_impala(layers: list[FoundLayer], reading: Reading) -> bool:
    """If the convolutions are IMPALA's, gives each its place in a stage, and puts them first."""
    convs = [layer for layer in layers if layer.is_conv]
    # Keras and Flax pad their pools differently.
    other_geometry = reading.strides or reading.pool or reading.flatten == "hwc"
    if reading.impala is False or (other_geometry and not reading.impala):
        return False
    for chain in (convs, sorted(convs, key=_first_index)):
        if _has_stages(chain) and (reading.impala or _has_blocks(chain)):
            for index, conv in enumerate(chain):
                conv.stage_place = index % STAGE
                conv.is_linear = conv.stage_place == STAGE - 1 and conv is not chain[-1]
            layers[:] = chain + [layer for layer in layers if not layer.is_conv]
            return True
    if reading.impala:
        raise BadInput(
            f"its convolutions are not IMPALA's stages of {STAGE}, each 3x3. Remove impala from "
            f"the spec, or {USE_MODEL}."
        )
    return False


def _first_index(layer: FoundLayer) -> int:
    """TorchBeast keeps a list for each place in a stage."""
    found = re.search(r"\.([0-9]{1,9})(\.|$)", layer.name)
    return int(found[1]) if found else 0


def _has_stages(chain: list[FoundLayer]) -> bool:
    return len(chain) % STAGE == 0 < len(chain) and all(
        conv.shape[2:] == (3, 3)
        and conv.norm is None
        and (index == 0 or conv.shape[1] == chain[index - 1].units)
        and (index % STAGE == 0 or conv.shape[1] == conv.units)
        for index, conv in enumerate(chain)
    )


def _has_blocks(chain: list[FoundLayer]) -> bool:
    """Whether each pair that would be a residual block is a module of its own."""
    names = [conv.name for conv in chain]
    blocks = (parent_of(names[at : at + 2]) for at in range(len(names)) if at % STAGE in (1, 3))
    return all(sum(is_under(name, block) for name in names) == 2 for block in blocks)
