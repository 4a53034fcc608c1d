"""Functions that modify the archive of a rebuilt pool, as a faulty client could."""

import io
import json
import warnings
import zipfile

import numpy as np


def read_members(data):
    """Return the content of each member of the zip archive `data`, by name."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(members):
    """Return a zip archive of `members`, which are pairs of a name and bytes. Names may repeat."""
    with (
        zipfile.ZipFile(data := io.BytesIO(), "w") as archive,
        warnings.catch_warnings(action="ignore"),
    ):
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content)
    return data.getvalue()


def encode_npy_header(text):
    """Return the start of a `.npy` file whose header is `text`."""
    header = text.encode() + b"\n"
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


def read_tables(data):
    """Return the manifest of the archive `data`, and its tables by `"component/table"`."""
    arrays = np.load(io.BytesIO(data))
    manifest = json.loads(arrays["manifest"].tobytes())
    names = map("/".join, manifest["labels"])  # `labels` is the stored name of the table keys.
    return manifest, {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}


def write_tables(manifest, tables):
    """Invert `read_tables`."""
    manifest_array = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez(data := io.BytesIO(), *tables.values(), manifest=manifest_array)
    return data.getvalue()


def list_fields(values, path=()):
    """Return a view of each scalar field of the array `values`, by a path such as `mean.value`."""
    if not values.dtype.names:
        return {".".join(path): values.view(np.uint8) if values.dtype == bool else values}
    return {
        field_path: field_values
        for name in values.dtype.names
        for field_path, field_values in list_fields(values[name], (*path, name)).items()
    }
