"""The one error that a caller should show without a traceback."""


class ModelError(ValueError):
    """A mistake in a name, a size or a source of weights. The message is "cause.\\nremedy."."""


def first_line(error: BaseException) -> str:
    """What a library said, cut to fit into the cause."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
