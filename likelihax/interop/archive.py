"""The container of a saved fit: a zip file of one JSON document and NumPy's .npy arrays, as in an .npz."""

import io
import json
import os
import pathlib
import uuid
import zipfile
from typing import Any

import numpy as np

FORMAT_VERSION = 3
_DOCUMENT = "likelihax.json"
_ZIP_MAGIC = b"PK\x03\x04"
_FIRST_NAME_AT = 30  # the offset of the first member's name in a zip file


def write(path: str | os.PathLike[str], document: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Write the archive atomically: it appears whole or not at all, and a file that was there stays until then."""
    target = pathlib.Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {os.fspath(path)!r}. Name a file in a folder that exists.")
    text = json.dumps({"format_version": FORMAT_VERSION, "n_arrays": len(arrays), **document}, allow_nan=False)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def damaged(path: str | os.PathLike[str], cause: Exception) -> ValueError:
    return ValueError(
        f"{os.fspath(path)!r} is cut short or damaged ({type(cause).__name__}: {cause}). Copy or save it again."
    )


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The JSON document and the arrays. A foreign, damaged or newer file is a `ValueError` that says which."""
    with open(path, "rb") as file:
        # The document comes first, so even a file that has lost its end shows whose it is.
        head = file.read(_FIRST_NAME_AT + len(_DOCUMENT))
        starts_as_ours = _ZIP_MAGIC.startswith(head[:4]) and _DOCUMENT.encode().startswith(head[_FIRST_NAME_AT:])
        foreign = ValueError(f"{os.fspath(path)!r} is not a likelihax file. Pass one that lhx.save wrote.")
        if not (starts_as_ours or zipfile.is_zipfile(file)):
            raise foreign
        try:
            with zipfile.ZipFile(file) as archive:
                document = (
                    json.loads(archive.read(_DOCUMENT)) if starts_as_ours or _DOCUMENT in archive.namelist() else None
                )
                if document is not None and document["format_version"] <= FORMAT_VERSION:
                    return document, [_array(archive, number) for number in range(document["n_arrays"])]
        except Exception as error:  # zipfile, json and NumPy have a dozen ways to object to a wrong byte.
            raise damaged(path, error) from error
    if document is None:
        raise foreign
    raise ValueError(
        f"{os.fspath(path)!r} was saved by a newer likelihax, in format version {document['format_version']}; "
        f"this one reads up to {FORMAT_VERSION}. Upgrade likelihax."
    )


def _array(archive: zipfile.ZipFile, number: int) -> np.ndarray:
    """The array with this number. The member is read to its end, which makes zipfile check its CRC."""
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{number}.npy")), allow_pickle=False)
