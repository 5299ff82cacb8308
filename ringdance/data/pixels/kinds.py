"""Naming the kinds of picture file that ringdance does not read, by extension or by first bytes."""

import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

HEIC_EXTENSIONS = (".heic", ".heif", ".hif")
FIRST_BYTES = 512
"""So much of a file's start tells its kind."""

_OTHER_EXTENSIONS_SHOWN = 5
_CONVERT = "convert to PNG or TIFF"


class Kind(NamedTuple):
    """A kind of file. `signature` is a regular expression for its first bytes."""

    name: str
    extensions: tuple[str, ...]
    signature: bytes
    remedy: str = _CONVERT

    @property
    def cause(self) -> str:
        """Why such a file gives no pixels."""
        return f"its format is {self.name}, which is not read ({self.remedy})"


HEIC = Kind(
    "HEIC",
    HEIC_EXTENSIONS,
    # The brands mif1 and msf1 are shared with AVIF, which names itself among the next ones.
    rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1(?!.{4,40}avi[fs]))",
    "run pip install pillow-heif, which is the extra [heic]",
)
CAMERA_RAW = Kind(
    "camera RAW",
    (".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"),
    rb"II\*\x00....CR\x02|....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]\x08|MMOR\x00|IIU\x00",
    "develop to JPEG or TIFF",
)
_KINDS = (
    HEIC,
    CAMERA_RAW,
    Kind("DICOM", (".dcm", ".dicom", ".ima"), rb".{128}DICM"),
    Kind("NIfTI", (".nii", ".nii.gz"), rb".{344}n[+i]1\x00|....n[+i]2\x00\r\n", "save the slices"),
    Kind("FITS", (".fits", ".fit", ".fts"), rb"SIMPLE  = "),
    Kind("JPEG XL", (".jxl",), rb"\xff\x0a|\x00\x00\x00\x0cJXL "),
    Kind("JPEG of more than 8 bits", (), rb"\xff\xd8.*\xff[\xc1-\xc3]\x00[\x0b\x11][\x09-\x10]"),
    Kind("JPEG-LS", (".jls",), rb"\xff\xd8.*\xff\xf7\x00[\x0b\x11]"),
    Kind("PAM or colour PFM", (".pam",), rb"P7\nWIDTH|PF\n\d"),
    Kind("TGA", (".tga",), rb"(?!)"),  # Its first bytes say nothing.
    Kind("JPEG XR", (".jxr", ".wdp"), rb"II\xbc\x01"),
    Kind("OpenEXR", (".exr",), rb"v/1\x01"),
    Kind("Radiance HDR", (".hdr",), rb"#\?(?:RADIANCE|RGBE)"),
    Kind("Photoshop PSD", (".psd", ".psb"), rb"8BPS\x00"),
    Kind("GIMP XCF", (".xcf",), rb"gimp xcf "),
    Kind("DDS", (".dds",), rb"DDS \x7c\x00"),
    Kind("QOI", (".qoi",), rb"qoif"),
    Kind("Windows icon", (".ico",), rb"\x00\x00\x01\x00[\x01-\x20]\x00"),
    Kind("Zeiss CZI", (".czi",), rb"ZISRAWFILE"),
    Kind("Nikon ND2", (".nd2",), rb"\xda\xce\xbe\x0a"),
    Kind("SVG", (".svg",), rb"(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<svg"),
    Kind("PDF", (".pdf",), rb"%PDF-"),
    Kind("PostScript", (".eps", ".ps"), rb"%!PS|\xc5\xd0\xd3\xc6"),
    Kind("NumPy array", (".npy", ".npz"), rb"\x93NUMPY", "save as TIFF, or write a Dataset"),
    Kind("HDF5", (".h5", ".hdf5"), rb"\x89HDF\r\n", "save as TIFF, or write a Dataset"),
    Kind(
        "video",
        (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg", ".3gp"),
        rb"....ftyp(?:iso.|mp4.|avc1|qt  |M4V |3gp.)|RIFF....AVI |\x1a\x45\xdf\xa3",
        "save the frames as images",
    ),
)
_BY_EXTENSION = {extension: kind for kind in _KINDS for extension in kind.extensions}


@functools.cache
def heic_is_available() -> bool:
    """Whether the extra `heic` is installed. This does not import it."""
    return importlib.util.find_spec("pillow_heif") is not None


def kind_by_first_bytes(start: bytes) -> Kind | None:
    """Find the kind of a file from its `FIRST_BYTES`. HEIC is found with or without the extra."""
    for kind in _KINDS:
        if re.match(kind.signature, start[:FIRST_BYTES], re.DOTALL):
            return kind
    return None


def kind_by_extension(extension: str) -> Kind | None:
    """Find the kind of picture that an extension such as ".dcm" stands for. ".txt" has none."""
    return _BY_EXTENSION.get(extension.lower())


def describe_skipped(counts_by_extension: Mapping[str, int]) -> str:
    """Count files that were passed over, as in "3 DICOM (convert to PNG or TIFF), 2 .txt".

    Pictures come first, each kind with its remedy. Other files follow under their extensions.
    """
    pictures, others = Counter[Kind](), Counter[str]()
    for extension, count in sorted(counts_by_extension.items()):
        kind = kind_by_extension(extension)
        if kind:
            pictures[kind] += count
        else:
            others[extension] += count
    parts = []
    for kind, count in pictures.most_common():
        remedy = kind.remedy
        if kind is HEIC and heic_is_available():
            remedy = "only new runs read it"
        parts.append(f"{count:,} {kind.name} ({remedy})")
    shown = others.most_common(_OTHER_EXTENSIONS_SHOWN)
    parts += [f"{count:,} {extension}" for extension, count in shown]
    rest = others.total() - sum(count for _, count in shown)
    if rest:
        parts.append(f"{rest:,} others")
    return ", ".join(parts)
