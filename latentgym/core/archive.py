"""The container of saved files: a JSON tree and its arrays in an .npz, without pickle.

`latentgym.persistence` defines the record types in that tree, and their migrations.
"""

import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentgym.core.files import PathLike, validate_input_path, write_atomically
from latentgym.core.limits import MAX_VALUES

FORMAT_VERSION = 4
HEADER = "latentgym"
MAX_COMPRESSION_RATIO = 100  # measured signals reach about 10, and a decompression bomb 1,000
UNCHECKED_BYTES = 2**25  # an archive below this size unpacks quickly at any ratio


@dataclass(frozen=True)
class Record:
    """A typed node of the tree."""

    type: str
    fields: dict[str, Any]


def write_archive(
    path: PathLike, content: object, to_record: Callable[[object], Record | None] = lambda value: None
) -> None:
    """Save records, arrays and scalars, nested in lists, tuples and dicts. `to_record` converts other objects."""
    arrays: dict[str, Any] = {}

    def encode(value: Any, key: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            # Dict keys may contain dots, so two paths can have one spelling.
            if key in arrays or not key.isprintable():
                key = f"array{len(arrays)}"
            arrays[key] = value
            return {"array": key}
        if record := value if isinstance(value, Record) else to_record(value):
            return {"type": record.type} | encode(record.fields, key)
        if isinstance(value, list | tuple):
            items = [encode(item, f"{key}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict) and all(isinstance(name, str) for name in value):
            return {"dict": {name: encode(item, f"{key}.{name}") for name, item in value.items()}}
        raise ValueError(f"Cannot save {key}: type {type(value).__name__} is not an array, scalar, list or dict.")

    try:
        header = json.dumps({"version": FORMAT_VERSION, "content": encode(content, "content")})
    except RecursionError:
        raise ValueError(f"Cannot save {path}: an attribute contains itself or is nested too deeply.") from None
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, **{HEADER: np.array(header)}, **arrays)


@contextmanager
def open_arrays(path: PathLike) -> Iterator[Mapping[str, Any]]:
    """Yield the arrays of an .npz file, each unpacked on access, after checking the declared sizes."""
    path = validate_input_path(path)
    with report_corruption(path):
        bundle = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
    with bundle:
        assert isinstance(bundle.zip, zipfile.ZipFile)
        size = sum(entry.file_size for entry in bundle.zip.infolist())
        limit = min(8 * MAX_VALUES, max(MAX_COMPRESSION_RATIO * path.stat().st_size, UNCHECKED_BYTES))
        if size > limit:
            raise ValueError(
                f"{path} unpacks to {size:,} bytes, past the limit of {limit:,} for a file of its size. "
                "If it is genuine, save it without compression, or split it into runs."
            )
        yield bundle


def count_values(arrays: Any, name: str) -> int:
    """Return the size of an array from `open_arrays`, without unpacking it."""
    with arrays.zip.open(f"{name}.npy") as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        return math.prod(read_header(file)[0])


@contextmanager
def report_corruption(path: PathLike) -> Iterator[None]:
    """Convert any failure to parse `path` into a ValueError."""
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # zipfile, zlib, json and NumPy each raise their own types
        raise ValueError(
            f"{path} is truncated, damaged, or not an .npz file of plain arrays ({type(error).__name__}: {error})."
        ) from None


def decode_archive(arrays: Mapping[str, Any], path: PathLike, from_record: Callable[[Record, int], object]) -> object:
    """Return what `write_archive` saved. `from_record(record, version)` builds each record, innermost first."""
    if HEADER not in list(arrays):
        raise ValueError(f"{path} was not saved by latentgym; for plain arrays of data use lg.read.")
    unpacked: dict[str, Any] = {}

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return [decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "array" in node:
            if node["array"] not in unpacked:  # repeated references must not multiply the memory
                unpacked[node["array"]] = arrays[node["array"]]
            return unpacked[node["array"]]
        if "tuple" in node:
            return tuple(decode(node["tuple"]))
        fields = {name: decode(item) for name, item in node["dict"].items()}
        return from_record(Record(node["type"], fields), version) if "type" in node else fields

    with report_corruption(path):
        header = json.loads(str(arrays[HEADER]))
        version = header["version"]
        if version <= FORMAT_VERSION:
            return decode(header["content"])
    raise ValueError(
        f"{path} has format version {version}, newer than this latentgym reads ({FORMAT_VERSION}); upgrade latentgym."
    )
