"""The parts that every checkpoint has, checked when it is read so that later code can rely on them.

Checksums catch damage. This catches a file that another program has changed and saved again.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from torch import Tensor

from ringdance.config.ranges import MOST_COUNT
from ringdance.utils import UserError

HEAD_FOLDER = r"head-\d+-[0-9a-f]{8}-(model|state)"

_Count = Annotated[int, Field(ge=0, le=MOST_COUNT)]
_Size = Annotated[int, Field(ge=1, le=MOST_COUNT)]
_Side = Annotated[int, Field(ge=1, le=2**16)]
_Pair = Annotated[list[float], Field(min_length=2, max_length=2)]
_PerChannel = Annotated[list[float], Field(min_length=3, max_length=3)]


class _Part(BaseModel):
    # Strict, because later code gets the stored values and not converted ones.
    model_config = ConfigDict(arbitrary_types_allowed=True, strict=True)


class _Scores(_Part):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]  # A run's further metrics.

    count: int
    correct1: int
    top1: float
    top5: float
    loss: float


class _Progress(_Part):
    train_count: _Size
    global_batch_size: _Size
    epoch: _Count
    samples_in_epoch: _Count
    step: _Count
    val: _Scores | None = None
    val_tta: _Scores | None = None
    best_top1: float | None = None


class _Validation(_Part):
    scores: _Scores
    of_users: list[str]
    intervals: dict[str, _Pair]
    baselines: dict[str, float]


class _Selection(_Part):
    metric: str
    lower_is_better: bool
    breaks_ties: bool
    is_users: bool
    epoch: _Count
    improved_epoch: _Count
    best: _Validation
    latest: _Validation


class _Preprocessing(_Part):
    image_size: _Side
    resize: _Side
    interpolation: Literal["bilinear", "bicubic"]
    mean: _PerChannel | None  # None if a user's own transform normalised the inputs.
    std: _PerChannel | None
    tensor_shape: Annotated[list[_Side], Field(min_length=3, max_length=3)] | None = None
    resize_mode: Literal["crop", "squash", "pad"] = "crop"
    image_width: _Side | None = None
    pixel_range: _Pair | None = None
    reading_version: Literal[1, 2] = 1


class _HeadFile(_Part):
    key: Annotated[list[str], Field(min_length=2)]
    rows: Annotated[list[_Count], Field(min_length=2, max_length=2)]
    # The name is joined to a run's folder, and must not lead out of it.
    file: Annotated[str, Field(pattern=rf"^{HEAD_FOLDER}/[^/\\]+\.safetensors$")]
    bytes: _Count
    crc32: int


class _Model(_Part):
    """What best.pt has."""

    model: dict[str, Tensor]
    classes: list[str]
    preprocessing: _Preprocessing
    settings: dict[str, Any]
    progress: _Progress
    decoded_size: _Side | None = None
    converted_norms: _Count | None = None
    head_files: list[_HeadFile] = []
    selection: _Selection | None = None
    thresholds: list[Annotated[float, Field(ge=0, le=1)]] = []

    @field_validator("thresholds")
    @classmethod
    def _has_one_for_each_class(cls, thresholds: list[float], info: ValidationInfo) -> list[float]:
        if len(thresholds) != len(info.data.get("classes", thresholds)):
            raise ValueError("there is not one for each class")
        return thresholds


class _HeadFiles(_Part):
    head_files: list[_HeadFile]


class _Report(_Part):
    record: dict[str, float]
    epoch: dict[str, float]
    run: dict[str, float]


class _Resumable(_Part):
    """What last.pt has beside that."""

    rate_rule: str
    derivation: dict[str, Any]
    optimizer: dict[str, dict[str, Any]]  # A user's optimizer may keep more than tensors.
    loss_scale: dict[str, float] | None = None
    skipped_steps: _Count
    skips_in_a_row: _Count
    report: _Report
    ranks: list[dict[str, Any]]


def check_layout(content: Mapping[str, Any], path: Path) -> None:
    """Raise `UserError` unless `content` has all that using its model needs."""
    _check(_Model, content, path)


def check_resumable(content: Mapping[str, Any], path: Path) -> None:
    """Raise `UserError` unless `content` also has all that further training needs."""
    _check(_Resumable, content, path)


def check_head_files(entries: Any, path: Path) -> None:
    """Raise `UserError` unless `entries` describe the files of a large classifier."""
    _check(_HeadFiles, {"head_files": entries}, path)


def _check(layout: type[_Part], content: Mapping[str, Any], path: Path) -> None:
    try:
        layout.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        part = ".".join(map(str, first["loc"]))
        raise UserError(
            f"{path} has been changed since it was saved ({part}: {first['msg']}).\n"
            "Name an unchanged checkpoint."
        ) from None
