"""A trained run's validation images, for the tools that calibrate or quantise its model."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ringdance.config.checking import check_layer
from ringdance.inference.trained import checkpoint_of, named_network
from ringdance.training.stored_run import open_for_validation
from ringdance.training.trainer import Trainer
from ringdance.utils import UserError, first_line


class Validation(NamedTuple):
    """How to validate the `run`. `model` and `plugins` are as for `load_trained`.

    `data` is the place of the run's data, if that has moved. With `open_set`, the embeddings are
    scored, and otherwise the logits.
    """

    run: Path
    model: Any = None
    plugins: Sequence[str] = ()
    data: Path | None = None
    device: str = "auto"
    open_set: bool = False

    @contextlib.contextmanager
    def opened(self, purpose: str) -> Iterator[Trainer]:
        """Load the model in float32, with its validation images. `purpose` is for the error."""
        with named_network(self.model, self.plugins) as arch, contextlib.ExitStack() as stack:
            given: dict[str, Any] = {
                "arch": arch,
                "data": self.data and str(self.data),
                "plugin": self.plugins,
            }
            given["open_set"] = self.open_set
            typed = {name: value for name, value in given.items() if value}
            typed = check_layer(typed | {"device": self.device, "precision": "fp32"})
            try:
                trainer = stack.enter_context(open_for_validation(checkpoint_of(self.run), typed))
            except UserError as error:
                raise UserError(
                    f"{purpose} needs the run's validation images. {first_line(error)}.\n"
                    "--data (in Python, data=) must name the run's own data, if that has moved. "
                    "For a Dataset of your own, add --plugin MODULE."
                ) from error
            if trainer.settings.open_set and not self.open_set:
                raise UserError(
                    f"{purpose} needs validation images of the classifier's own classes, and this "
                    "run has --open-set.\nLeave out --calibrate, or give --int8 with --embeddings."
                )
            # Where it cannot draw the split again, the trainer validates on all images.
            if trainer.settings.val_fraction and not len(trainer.batches.data.train):
                raise UserError(
                    f"{purpose} needs the run's validation images, and cannot tell them from its "
                    "training images, because the files or their labels have changed.\n"
                    "Name a copy of the data as it was with --data, or train again on the new data."
                )
            yield trainer
