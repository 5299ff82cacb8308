"""Validation under --open-set: the images are embedded, and searched for among themselves."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ringdance.data.batches import MicroBatch
from ringdance.data.transforms.tta import views
from ringdance.features.embedding import Embedder
from ringdance.objectives.retrieval import Gallery
from ringdance.parallel import Group
from ringdance.runs.heads import classifier_name
from ringdance.runs.scores import Scores
from ringdance.runtime.heartbeat import HEARTBEAT
from ringdance.training.step import TrainStep


@torch.no_grad()
def score_by_search(
    step: TrainStep,
    batches: Iterable[MicroBatch],
    group: Group,
    tta: str,
    embed: Callable[[Tensor], Tensor] | None = None,
) -> Scores:
    """Score all ranks' `batches`. All ranks call it. `embed` takes the place of the model."""
    settings = step.strategy.settings
    embed = embed or Embedder(step.model, classifier_name(settings), settings.arch)
    own = []
    for inputs, labels in batches:
        with step.autocast():
            weighted = [embed(view) * share for view, share in views(inputs, tta)]
        own.append((torch.stack(weighted).sum(0), labels))
    gathered = _of_all_ranks(own, group, step.device)
    gallery = Gallery(*gathered, group, HEARTBEAT.beating) if gathered else None
    # Broken images, or a stop, may have left nothing to search for.
    if gallery is None or not gallery.query_count:
        return Scores(0, 0, 0.0, 0.0, 0.0)
    estimates = gallery.search_scores() | gallery.accept_scores(settings.false_accept_rates)
    # The nearest image's class is the answer, which gives these two their usual meaning.
    estimates |= {"top1": estimates["recall_at_1"], "top5": estimates["recall_at_5"]}
    count = gallery.query_count
    return Scores.of_estimates(count, round(estimates["top1"].value * count / 100), estimates)


def _of_all_ranks(
    own: list[tuple[Tensor, Tensor]], group: Group, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """All embeddings and labels. A rank that got no batch learns their width from the others."""
    count = sum(len(labels) for _, labels in own)
    width = own[0][0].shape[1] if own else 0
    counts, widths = zip(*group.allgather_object((count, width)), strict=True)
    if not sum(counts):
        return None
    nothing = torch.empty(0, max(widths), device=device), torch.empty(0, device=device).long()
    embeddings, labels = map(torch.cat, zip(nothing, *own, strict=True))
    return group.allgather_rows(embeddings.double(), counts), group.allgather_rows(labels, counts)
