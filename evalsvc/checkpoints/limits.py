"""How large a checkpoint may be. Each limit is far above what a DQN needs."""

from evalsvc.system.errors import BadInput

MAX_BYTES = 2 << 30
MAX_PARAMETERS = 250_000_000
MAX_LAYERS = 200
MAX_MODULES = 10_000
MAX_ONNX_BATCH = 1024
MAX_LAYER_OUTPUTS = 10_000_000
MAX_PICKLE_STEPS = 3_000_000
MAX_NESTING = 100
MAX_ARCHIVE_ENTRIES = 50_000

SAVE_ALONE = "Save the network alone: torch.save(net.state_dict(), FILE)."


def check_size(size: int, verb: str) -> None:
    if size > MAX_BYTES:
        raise BadInput(
            f"it {verb} {size / 2**30:.1f} GiB, past the limit of {MAX_BYTES >> 30} GiB. "
            + SAVE_ALONE
        )
