"""The tuning cache: one small JSON file for each entry, named by a hash of its key. docs/tuning.md has the format.

A file appears whole, by renaming, or not at all. So processes need no lock, a kill or a damaged file costs at most
one entry, and folders from several machines merge by copying.
"""

import contextlib
import hashlib
import json
import os
import uuid
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

from ..runtime.compiler import triton_folder

VERSION = 1
_MOST_BYTES, _MOST_UNSAVED = 65_536, 4096

# What this process has tuned, for when the folder cannot be written.
_unsaved: OrderedDict[Path, str] = OrderedDict()


def folder() -> Path:
    # Path.expanduser would raise for an unknown user, and fail the call.
    return Path(os.path.expanduser(os.environ.get("TRITON_TILES_CACHE") or triton_folder("tiles")), f"v{VERSION}")


def _path(key: dict[str, str]) -> Path:
    return folder() / (hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32] + ".json")


def read(key: dict[str, str]) -> str | None:
    """The name of the winning candidate, or None where there is no sound entry."""
    path = _path(key)
    if (choice := _unsaved.get(path)) is not None:
        return choice
    try:
        with path.open("rb") as file:
            entry = json.loads(file.read(_MOST_BYTES))
        sound = entry["version"] == VERSION and entry["key"] == key and isinstance(entry["choice"], str)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return entry["choice"] if sound else None


def write(key: dict[str, str], choice: str, microseconds: dict[str, float]) -> None:
    """Store the winning candidate's name. If the folder cannot be written, it lasts for this process."""
    entry: dict[str, Any] = {"version": VERSION, "key": key, "choice": choice, "microseconds": microseconds}
    path = _path(key)
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(entry, indent=1), encoding="utf-8")
        unfinished.replace(path)
    except OSError as error:
        _unsaved[path] = choice
        if len(_unsaved) > _MOST_UNSAVED:
            _unsaved.popitem(last=False)
        warnings.warn(f"tuning results last only for this process: {error}", stacklevel=2)
    finally:
        with contextlib.suppress(OSError):  # it has been renamed, or was never made
            unfinished.unlink()
