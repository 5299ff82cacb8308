"""All readable images of a data set in one numbering, whatever their split."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringdance.data.split_drawing import files_of
from ringdance.data.splits import host_labels, named_splits, targets_of
from ringdance.training.probing import Probing
from ringdance.utils import RunError, chunks


class Images:
    """Has each image's `features`, `targets` and path, and the number of its split in `splits`."""

    def __init__(self, trainer: Probing) -> None:
        self._batches, data = trainer.batches, trainer.batches.data
        self.classes, self.split_names = data.classes, list(named_splits(data))
        self.paths: list[str] = []
        values, labels, samples = [], [], []
        for name, split in named_splits(data).items():
            features = trainer.extractor.of(name)
            if features is None:
                raise RunError(
                    f"The audit was ended by {trainer.stop.cause}.\n"
                    "Run it again, and it goes on from the features that it has computed."
                )
            values.append(features.values)
            samples.append(features.samples)
            labels.append(host_labels(split)[features.samples])
            files = files_of(split)
            paths = list(files.paths()) if files else None
            self.paths += [paths[at] if paths else f"{name} image {at}" for at in features.samples]
        trainer.check_broken_images()
        self.features = torch.cat(values)
        self.targets = torch.from_numpy(targets_of(data, np.concatenate(labels)))
        self.splits = np.repeat(np.arange(len(samples)), list(map(len, samples)))
        self._samples = np.concatenate(samples)

    def __len__(self) -> int:
        return len(self.paths)

    def label_text(self, target: Tensor) -> str:
        """Name a class, or a set of classes with semicolons between them."""
        numbers = target.nonzero().flatten().tolist() if target.ndim else [int(target)]
        return ";".join(self.classes[number] for number in numbers)

    def inputs(self, images: Iterable[int]) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Decode these images again, a batch at a time. Gives their numbers and the inputs."""
        wanted = np.unique(np.fromiter(images, np.int64))
        for split, name in enumerate(self.split_names):
            numbers = wanted[self.splits[wanted] == split]
            samples = self._samples[numbers]
            turns = chunks(samples, self._batches.val_batch_size)
            for readable, inputs in self._batches.unchanged(name, turns):
                if len(readable):
                    yield numbers[np.searchsorted(samples, readable)], inputs
