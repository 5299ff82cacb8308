"""The size of a network's input, which need not be square."""

ImageSize = int | tuple[int, int]
"""The side of a square, or else the height and the width."""


def sides(size: ImageSize) -> tuple[int, int]:
    """Return the height and the width."""
    return (size, size) if isinstance(size, int) else size


def size_text(size: ImageSize) -> str:
    """Write a size for a message, as 224 or 96x384."""
    height, width = sides(size)
    return str(height) if height == width else f"{height}x{width}"
