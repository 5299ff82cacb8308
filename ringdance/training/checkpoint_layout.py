"""The parts that every checkpoint has, checked when it is read so that later code can rely on them.

Checksums catch damage. This catches a file that another program has changed and saved again.
"""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)
from torch import Tensor

from utils import UserError

HEAD_FOLDER = r"head-\d+-[0-9a-f]{8}-(model|state)"


class _Scores(BaseModel):
    count: int
    correct1: int
    top1: float
    top5: float
    loss: float


class _Progress(BaseModel):
    train_count: PositiveInt
    global_batch_size: PositiveInt
    epoch: NonNegativeInt
    samples_in_epoch: NonNegativeInt
    step: NonNegativeInt
    val: _Scores | None = None
    val_tta: _Scores | None = None
    best_top1: float | None = None


class _Preprocessing(BaseModel):
    image_size: PositiveInt
    resize: PositiveInt
    interpolation: str
    mean: list[float]
    std: list[float]


class _HeadFile(BaseModel):
    key: Annotated[list[str], Field(min_length=2)]
    rows: tuple[NonNegativeInt, NonNegativeInt]
    # The name is joined to a run's folder, and must not lead out of it.
    file: Annotated[str, Field(pattern=rf"^{HEAD_FOLDER}/[^/\\]+\.safetensors$")]
    bytes: NonNegativeInt
    crc32: int


class _Model(BaseModel):
    """What best.pt has."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    model: dict[str, Tensor]
    classes: list[str]
    preprocessing: _Preprocessing
    settings: dict[str, Any]
    progress: _Progress
    head_files: list[_HeadFile] = []


class _Resumable(_Model):
    """What last.pt has."""

    rate_rule: Any
    derivation: Any
    optimizer: dict[str, dict[str, Any]]
    report: dict[str, Any]
    ranks: list[dict[str, Any]]


def check_layout(content: dict[str, Any], path: Path) -> None:
    """Raise `UserError`, with the first part that is missing or of a wrong type."""
    layout = _Resumable if "optimizer" in content else _Model
    try:
        layout.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        part = ".".join(map(str, first["loc"]))
        raise UserError(
            f"{path} has been changed since it was saved ({part}: {first['msg']}).\n"
            "Name an unchanged checkpoint."
        ) from None
