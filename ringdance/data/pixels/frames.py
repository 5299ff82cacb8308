"""The shape of a network's input, and how a picture of another shape gets into it."""

from typing import Literal, NamedTuple

ResizeMode = Literal["crop", "squash", "pad"]

PAD_COLOUR = (0, 0, 0)


class Frame(NamedTuple):
    """The `height` and `width` of an input. At any other height it keeps its proportions."""

    height: int
    width: int
    mode: ResizeMode = "crop"

    def __str__(self) -> str:
        """The size as --image-size takes it."""
        return str(self.height) if self.is_square else f"{self.height}x{self.width}"

    @property
    def is_square(self) -> bool:
        return self.height == self.width

    @property
    def shape(self) -> tuple[int, int]:
        """The height and the width."""
        return self.height, self.width

    @property
    def aspect(self) -> float:
        """The width divided by the height."""
        return self.width / self.height

    def at(self, height: int) -> "Frame":
        """Return the frame at another height."""
        return Frame(height, max(1, round(height * self.width / self.height)), self.mode)

    def filled_shape(self, height: float, width: float) -> tuple[int, int]:
        """The rows and columns that a picture of this shape fills. Padding takes the rest."""
        if self.mode != "pad":
            return self.shape
        if width / height > self.aspect:
            return max(1, round(height / width * self.width)), self.width
        return self.height, max(1, round(width / height * self.height))

    def corner(self, rows: int, columns: int) -> tuple[int, int]:
        """The top and the left of a centred picture, rounded as by Pillow's `ImageOps.pad`."""
        return round((self.height - rows) / 2), round((self.width - columns) / 2)


SQUARE = Frame(1, 1)
"""The default, where only the proportions and the mode matter."""
