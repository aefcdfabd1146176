"""Opens torch files, old and new, and safetensors files, without torch."""

import io
import zipfile
from typing import Any

import numpy as np
import safetensors

from evalsvc.checkpoints.formats.rebuild import BFLOAT16, Rebuilder, Storage, from_bytes
from evalsvc.checkpoints.formats.unpickle import as_key, unpickle
from evalsvc.checkpoints.limits import MAX_ARCHIVE_ENTRIES, SAVE_ALONE, check_size
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

ZIP_START = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_SAFETENSORS_TYPES = {"BF16": BFLOAT16, "BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)
}


def open_archive(data: bytes) -> zipfile.ZipFile:
    """A zip whose stated sizes, to which `read_member` holds it, are within the limits."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    entries = archive.infolist()
    if len(entries) > MAX_ARCHIVE_ENTRIES:
        raise BadInput(f"it holds over {MAX_ARCHIVE_ENTRIES:,} entries. {SAVE_ALONE}")
    check_size(sum(entry.file_size for entry in entries), "unpacks to")
    # zipfile cannot bound what the other methods unpack.
    if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
        raise BadInput("it was packed again with bzip2 or LZMA. Use the file as it was saved.")
    return archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.CRC == 0:  # torch can be told to save without checksums
        entry.CRC = None  # type: ignore[assignment]
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def is_legacy_torch(data: bytes) -> bool:
    return data.startswith(b"\x80") and _LEGACY_MAGIC in data[:32]


def is_safetensors(data: bytes) -> bool:
    return data[8:9] == b"{" and data[4:8] == bytes(4)


def read_torch(data: bytes) -> Any:
    """What `torch.save` wrote, with arrays for tensors and records for objects."""
    return _read_zip(open_archive(data)) if data.startswith(ZIP_START) else _read_legacy(data)


def read_pickle(data: bytes) -> Any:
    return Rebuilder().rebuild(unpickle(io.BytesIO(data)))


def read_safetensors(data: bytes) -> dict[str, Array]:
    """By name, since the format keeps no order."""
    return {
        name: from_bytes(x["data"], np.dtype(_SAFETENSORS_TYPES[x["dtype"]])).reshape(x["shape"])
        for name, x in sorted(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    }


class _Storages(dict[str, Storage]):
    def resolve(self, reference: Any) -> Any:
        if reference[0] == "module":  # old files keep a class's source beside its name
            return reference[1]
        if len(reference) > 5 and reference[5] is not None:
            raise BadInput(f"it holds storage views from before torch 0.4. {SAVE_ALONE}")
        return self.setdefault(as_key(reference[2]), Storage(reference[1].name))


def _read_zip(archive: zipfile.ZipFile) -> Any:
    names = archive.namelist()
    folder = next(name for name in names if name.endswith("/data.pkl")).removesuffix("data.pkl")
    if f"{folder}byteorder" in names and read_member(archive, f"{folder}byteorder") == b"big":
        raise BadInput("it was saved on a big-endian machine. Load and save it again with torch.")
    storages = _Storages()
    tree = unpickle(io.BytesIO(read_member(archive, f"{folder}data.pkl")), storages.resolve)
    for key, storage in storages.items():
        storage.values = from_bytes(read_member(archive, f"{folder}data/{key}"), storage.dtype)
    return Rebuilder().rebuild(tree)


def _read_legacy(data: bytes) -> Any:
    stream, storages = io.BytesIO(data), _Storages()
    for _ in ("magic number", "protocol", "system"):
        unpickle(stream)
    tree = unpickle(stream, storages.resolve)
    keys = unpickle(stream)
    start = stream.tell()
    for key in keys:
        storage = storages[as_key(key)]
        size = int.from_bytes(data[start : start + 8], "little") * storage.dtype.itemsize
        start += 8 + size
        if start > len(data):
            raise EOFError("the weights end early")
        storage.values = from_bytes(memoryview(data)[start - size : start], storage.dtype)
    return Rebuilder().rebuild(tree)
