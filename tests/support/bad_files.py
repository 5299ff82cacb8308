"""Files that are vast to a reader and small on the disk."""

import functools
import gzip
import io
import json
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

MIB = 2**20
GIB = 2**30


def oversize(path, start=b"", size=8 * GIB):
    """A sparse file: `start`, then zeros."""
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)
    return Path(path)


def tar_bomb(name, size, kind=tarfile.REGTYPE):
    """A tar.gz whose one member is `size` zeros. gzip reads joined streams as one."""
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    zeros = gzip.compress(bytes(MIB))
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + zeros * (size // MIB + 1)


@functools.cache
def zip_bomb(name):
    """A zip whose one member is 300 MiB of zeros."""
    content = io.BytesIO()
    with (
        zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(name, "w") as member,
    ):
        for _ in range(300):
            member.write(bytes(MIB))
    return content.getvalue()


def write_bomb(path, name):
    path = Path(path)
    path.write_bytes(tar_bomb(name, 2 * GIB) if path.suffix == ".gz" else zip_bomb(name))
    return path


def write_parquet(path, images, labels, description=None):
    features = {"image": {"_type": "Image"}, "label": {"names": ["ant", "bee"]}}
    description = description or json.dumps({"info": {"features": features}})
    columns = {"image": [{"bytes": content} for content in images], "label": labels}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata={"huggingface": description}), path)
