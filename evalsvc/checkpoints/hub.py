"""Downloads `hf://OWNER/REPO/FILE` from the Hugging Face Hub.

Only what a caller typed comes here. No name that is read from a file or a request does.
"""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from evalsvc.checkpoints.functions import admitted
from evalsvc.system.errors import BadInput, MachineError

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", re.DOTALL)
_ZOO_FILES = ("args.yml", "config.yml", "vecnormalize.pkl", "vec_normalize.pkl")
LONGEST_WAIT_SECONDS = 86_400
"""Users write a huge timeout for "never", and the Hub's client overflows past 24 days."""


def fetched[Given](source: Given) -> Given | Path:
    """The cached copy of a Hub address, or a function's name. All else comes back as it is."""
    if function := admitted(source):
        return function
    if not (isinstance(source, str) and source.startswith(SCHEME)):
        return source
    address = _ADDRESS.fullmatch(source)
    if not address or {"", ".", ".."} & set(address[3].split("/")):
        raise BadInput(f"{source} names no file. Write hf://OWNER/REPO[@REVISION]/FILE.")
    repo, revision, name = address.groups()
    path = _download(source, repo, revision, _with_side_files(PurePosixPath(name))) / name
    if not path.is_file():
        raise BadInput(f"{repo} has no file {name}. Check the name on the repository's page.")
    return path


def with_fetched(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a gate's options that name other checkpoints."""
    return {k: fetched(v) if k in ("baseline", "reference") else v for k, v in options.items()}


def _with_side_files(file: PurePosixPath) -> list[str]:
    """Patterns for the file, its spec, an ONNX file's data and an RL Zoo agent's settings."""
    folder, stem = glob.escape(str(file))[: -len(glob.escape(file.name))], glob.escape(file.stem)
    name = glob.escape(file.name)
    beside = [name, f"{stem}.toml", f"{name}.toml", f"{stem}.*data"]
    if file.suffix == ".zip":
        beside += [within + zoo for within in ("", f"{stem}/", "*-v[0-9]*/") for zoo in _ZOO_FILES]
        beside.append(re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", stem, count=1))
    return [folder + pattern for pattern in beside]


def _download(source: str, repo: str, revision: str | None, patterns: list[str]) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        from huggingface_hub import constants, errors, snapshot_download
    except ImportError:
        raise BadInput(f'{source} needs huggingface_hub: pip install "evalsvc[hub]".') from None
    constants.HF_HUB_DISABLE_TELEMETRY = True  # the caller may have imported it already
    for timeout in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, timeout, min(getattr(constants, timeout), LONGEST_WAIT_SECONDS))
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
    except errors.HFValidationError as error:
        raise BadInput(f"{source} names no repository. {error}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise BadInput(
            f"The Hub does not have {source}, or does not show it to you. Check the name; for a "
            "private or gated repository, set HF_TOKEN."
        ) from None
    except Exception as error:  # its HTTP client has errors of its own
        cause = str(error).partition("\n")[0].rstrip(".")
        raise MachineError(
            f"Cannot download {source}: {cause:.300}. Check the network and the space in HF_HOME."
        ) from None
