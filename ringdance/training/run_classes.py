"""The classes of a run's classifier, from its data and its weights or checkpoint."""

from dataclasses import replace

from ringdance.config.settings import Settings
from ringdance.data.open_set import search_notes, training_part, with_other_splits
from ringdance.data.splits import Data
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.runs.initial_weights import InitialWeights, match_classes
from ringdance.training.run_data import as_stored
from ringdance.utils import UserError

Notes = tuple[str, ...]


def first_classes(
    initial: InitialWeights | None, data: Data, settings: Settings, evaluate: bool
) -> tuple[InitialWeights | None, Data, Notes]:
    """Give a new run's data its classes, and decide whether the weights' classifier stays."""
    notes = search_notes(data, settings.false_accept_rates) if settings.open_set else ()
    if initial and settings.open_set and evaluate:  # No classifier is needed.
        if settings.embedding_size not in (0, initial.head.get("embedding_size")):
            raise UserError(
                f"{initial.weights.source} has no projection to {settings.embedding_size:,} "
                "values, so a random one would be scored.\n"
                "Leave out --embedding-size, or train first."
            )
        return initial, data, (*notes, f"weights from {initial.weights.source}")
    matched = training_part(data) if settings.open_set else data
    if initial:
        initial, matched, note = match_classes(initial.for_head_of(settings), matched, evaluate)
        notes += (note,)
    return initial, with_other_splits(matched, data) if settings.open_set else matched, notes


def stored_classes(
    data: Data, checkpoint: Checkpoint, settings: Settings, evaluate: bool
) -> tuple[Data, Notes]:
    """Give the data of a stored run that run's classes."""
    if not settings.open_set:
        return as_stored(data, checkpoint, evaluate), ()
    notes = search_notes(data, settings.false_accept_rates)
    if evaluate:
        return replace(data, classes=checkpoint["classes"]), notes
    return with_other_splits(as_stored(training_part(data), checkpoint, evaluate), data), notes
