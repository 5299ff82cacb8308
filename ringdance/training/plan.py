"""What rank 0 decides before a run begins: the data, the settings and the position."""

import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch

from ringdance import models
from ringdance.config.checking import check_layer
from ringdance.config.finished_runs import without_unused_changes
from ringdance.config.recipe_fit import before_data, needs_each_epochs_scores
from ringdance.config.resolve import Ranks, Resolved, resolve_new, resolve_resumed
from ringdance.config.settings import Invocation, Overrides, Settings
from ringdance.data.crop_notes import crop_notes
from ringdance.data.own.dataset_data import numbered_classes
from ringdance.data.readers.source import Source
from ringdance.data.readers.sources import find_data
from ringdance.data.split_drawing import SplitFile
from ringdance.data.splits import Data
from ringdance.data.transforms.augment import Preprocessing
from ringdance.disk.paths import real_path
from ringdance.parallel import Group
from ringdance.registry import refuse_missing_parts
from ringdance.registry.table import is_object_name
from ringdance.runs.checkpoint_file import Checkpoint
from ringdance.runs.head_files import StoredHead
from ringdance.runs.initial_weights import InitialWeights, read_initial_weights
from ringdance.runs.placement import Placement
from ringdance.runs.progress import Progress, Stop
from ringdance.runtime.launch_reports import briefing
from ringdance.runtime.precision import fastest_precision
from ringdance.training import own_data
from ringdance.training.auto.choosing import choose_backbone, choose_training
from ringdance.training.data_loading import (
    absolute_paths,
    find_resumed,
    load_for_run,
    recipe_hints,
    with_measured_pixels,
)
from ringdance.training.head_state import take_out_head
from ringdance.training.labelling import check_loss, check_same_labelling, with_labelling
from ringdance.training.preflight.checks import check_fit, check_settings
from ringdance.training.preflight.optimizer_check import optimizer_values
from ringdance.training.preprocessing import preprocessing_of
from ringdance.training.run_classes import first_classes, stored_classes
from ringdance.training.run_data import (
    resumed_source,
    source_of,
    with_replaced_dataset,
    without_replaced_paths,
)
from ringdance.training.run_splits import copy_notes, resumed_fractions, split_seed_of, with_splits
from ringdance.utils import UserError, warn

BULKY_SECTIONS = {"model", "live_model", "optimizer", "powersgd", "strategy"}
"""The parts of a checkpoint that are as large as the network."""
_LEAST_IMAGES_FROM_SCRATCH = 20_000


@dataclass(frozen=True)
class RunPlan:
    """A run's settings, preprocessing and position, which are the same on all ranks.

    Only rank 0 has the tensors to start from: `initial`, `stored_head`, and those of `checkpoint`.
    It alone has the list of the `splits`, if they were drawn. `notes` are for the user.
    """

    resolved: Resolved
    preprocessing: Preprocessing
    progress: Progress
    checkpoint: Checkpoint | None
    initial: InitialWeights | None = None
    notes: tuple[str, ...] = ()
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    stored_head: StoredHead | None = None
    will_train: bool = True
    splits: SplitFile | None = None

    @property
    def settings(self) -> Settings:
        """The run's settings, with nothing left to detect or to scale."""
        return self.resolved.settings

    def for_all_ranks(self) -> "RunPlan":
        """Return the plan without its tensors, which are broadcast once each rank has a model."""
        outline = None
        if self.checkpoint:
            stored = self.checkpoint.items()
            outline = cast(Checkpoint, {k: v for k, v in stored if k not in BULKY_SECTIONS})
            if "ranks" in outline:
                outline["ranks"] = [{} for _ in outline["ranks"]]
        return replace(self, checkpoint=outline, initial=None, stored_head=None, splits=None)

    def release_weights(self) -> None:
        """Once they are loaded. Each rank would otherwise hold a second model to the end."""
        cast(dict[str, Any], self.checkpoint or {}).clear()
        if self.initial:
            self.initial.weights.state.clear()
        if self.stored_head:
            self.stored_head.whole.clear()


def decide_plan(
    typed: Overrides, placement: Placement, ranks: Ranks, group: Group, device: torch.device
) -> tuple[RunPlan, Data]:
    """Read the data, and resolve the settings for `ranks`. Only rank 0 calls it."""
    typed = typed | absolute_paths(typed)
    if typed.get("weights") and typed.get("pretrained"):
        raise UserError("--weights and --pretrained each name the first weights.\nKeep one.")
    if placement.checkpoint:
        start, data = _resume(typed, placement, ranks, group, device)
    else:
        launch = briefing()  # It may begin a run with fewer hosts than it was asked to use.
        ranks = replace(ranks, count=launch.planned_ranks) if launch else ranks
        start, data = _begin(typed, placement, ranks, group, device)
        start = replace(start, run_id=launch.run_id) if launch else start
    if typed.get("num_classes", len(data.classes)) != len(data.classes):
        raise UserError(
            f"--num-classes is {typed['num_classes']}, but the data has {len(data.classes)}.\n"
            "Leave it out: the classifier's size comes from the data."
        )
    if not placement.call.evaluate:
        check_loss(start.settings)
        check_fit(start.settings, data)
    return replace(start, will_train=not placement.call.evaluate), data


def _begin(
    typed: Overrides, placement: Placement, ranks: Ranks, group: Group, device: torch.device
) -> tuple[RunPlan, Data]:
    call = placement.call
    only_typed = before_data(typed)
    found = find_data(source_of(only_typed, call))
    of_optimizer = optimizer_values(only_typed, device)
    hints = replace(recipe_hints(only_typed, found), of_optimizer=of_optimizer)
    tensor_shape = found.datasets.tensor_shape if found.datasets else None
    if tensor_shape:
        typed = own_data.with_tensor_size(typed, tensor_shape)
    is_auto = typed.get("recipe") == "auto" and not call.evaluate
    auto_notes: tuple[str, ...] = ()
    if is_auto:
        chosen, auto_notes = choose_backbone(typed, found.files, ranks.count, device)
        hints = replace(hints, chosen=chosen)
    initial = read_initial_weights(resolve_new(typed, ranks, hints).settings, typed)
    if initial:
        published = initial.published_for_evaluation if call.evaluate else initial.published
        hints = replace(hints, published=published, is_transformer=initial.is_transformer)
        typed = {name: value for name, value in typed.items() if (name, value) != ("stem", "auto")}
    elif call.evaluate:
        raise UserError(
            "--evaluate has no trained model to validate.\nAdd --resume RUN or --weights SOURCE."
        )
    resolved = resolve_new(typed, ranks, hints)
    settings, source = resolved.settings, source_of(resolved.settings, call)
    if tensor_shape:
        settings = own_data.without_image_changes(settings, typed)
    check_settings(settings, call, group, device)  # Before what may be a long download.
    default_classes = None
    if found.datasets and "num_classes" in typed:
        default_classes = numbered_classes(typed["num_classes"])
    elif initial and call.evaluate:
        default_classes = initial.weights.classes
    source, found = with_measured_pixels(source, found)
    data = load_for_run(source, placement, default_classes, found)
    settings = with_labelling(settings, typed, data)
    fractions = settings.val_fraction, settings.test_fraction
    data, fraction, splits = with_splits(
        data, *fractions, split_seed_of(settings), call.evaluate, settings.open_set
    )
    data = own_data.checked(data, settings, fraction, call)
    notes: tuple[str, ...] = () if call.evaluate else copy_notes(data)
    initial, data, of_classes = first_classes(initial, data, settings, call.evaluate)
    notes += of_classes if initial else (*of_classes, *_from_scratch_notes(settings, data))
    settings = _with_facts(settings, source, data, fraction)
    if settings.precision == "auto":
        fastest = fastest_precision(settings, call, device)
        settings = settings.model_copy(update={"precision": fastest})
    if is_auto:
        steps, weights = preprocessing_of(settings, data), initial.weights if initial else None
        chosen, more = choose_training(
            settings, typed, data, steps, weights, call, ranks.count, device
        )
        # Only what the choices change is taken over, so that the facts of the data stay.
        before = resolved.settings
        resolved = resolve_new(typed, ranks, replace(hints, chosen=hints.chosen | chosen))
        changes = {name: new for name, new in resolved.settings if new != getattr(before, name)}
        settings, notes = settings.model_copy(update=changes), notes + auto_notes + more
        check_settings(settings, call, group, device)
    resolved, steps = replace(resolved, settings=settings), preprocessing_of(settings, data)
    notes += crop_notes(found.files or found.datasets, steps.rendering(settings.max_pixels))
    progress = _first_position(settings, data)
    return RunPlan(resolved, steps, progress, None, initial, notes, splits=splits), data


def _first_position(settings: Settings, data: Data) -> Progress:
    step_size = settings.global_batch_size
    if settings.probe == "only":  # Its one step takes all images.
        step_size = max(1, len(data.train))
    # With no training images there is no epoch either, but a position must still be defined.
    return Progress(max(len(data.train), step_size), step_size)


def _from_scratch_notes(settings: Settings, data: Data) -> tuple[str, ...]:
    """A user's own network may load weights by itself, and their own `Dataset` is no folder."""
    is_few = data.name == "folder" and len(data.train) < _LEAST_IMAGES_FROM_SCRATCH
    if not is_few or settings.open_set or models.architecture(settings.arch).custom:
        return ()
    return (
        f"this run trains from scratch on only {len(data.train):,} images; --recipe auto starts "
        "from pretrained weights, which is usually quicker and far more accurate",
    )


def _resume(
    typed: Overrides, placement: Placement, ranks: Ranks, group: Group, device: torch.device
) -> tuple[RunPlan, Data]:
    call, checkpoint = placement.call, placement.checkpoint or {}
    stored = _stored(checkpoint, placement.source)
    steps = Preprocessing.from_description(checkpoint["preprocessing"])
    stored = replace(stored, settings=_with_typed_data(stored.settings, steps, typed, call))
    if typed.get("precision") == "auto":
        typed = typed | {"precision": fastest_precision(stored.settings, call, device)}
    if stored.settings.best_metric is None and typed.get("best_metric") == "top1":
        # That is what the first release chose by, though it stored no name.
        typed = {name: value for name, value in typed.items() if name != "best_metric"}
    if stored.settings.val_every >= stored.settings.epochs > 1 and needs_each_epochs_scores(typed):
        typed = {"val_every": 1} | typed
    resolved = resolve_resumed(stored, typed, ranks)
    progress = placement.progress
    if not call.evaluate:
        resolved = _for_remaining_steps(stored, resolved, progress)
        refuse_missing_parts(resolved.settings.model_dump())
    settings = resolved.settings
    check_settings(settings, call, group, device)
    source = resumed_source(settings, call, steps)
    data = load_for_run(source, placement, checkpoint["classes"], find_resumed(source, typed, call))
    check_same_labelling(settings, data)
    fractions = resumed_fractions(data, checkpoint, settings, typed, call.evaluate)
    # The splits are drawn as the run drew them, even if --evaluate scores them in the other way.
    seed, whole_classes = split_seed_of(settings), stored.settings.open_set
    data, fraction, splits = with_splits(data, *fractions, seed, call.evaluate, whole_classes)
    if steps.tensor_shape:
        steps = own_data.tensor_preprocessing(settings, steps.tensor_shape)
    own_data.check_same_inputs(data, steps, call.evaluate)
    data = own_data.checked(data, settings, fraction, call)
    data, notes = stored_classes(data, checkpoint, settings, call.evaluate)
    checkpoint["classes"] = []  # The data has them now, and millions take room on every rank.
    head = take_out_head(checkpoint, placement.source or Path(), settings, placement.head_files)
    if not call.evaluate:
        notes += _lost_state_notes(checkpoint, stored.settings, settings, group)
    start = RunPlan(resolved, steps, progress, checkpoint, notes=notes, stored_head=head)
    return replace(start, run_id=checkpoint.get("run_id", start.run_id), splits=splits), data


def _for_remaining_steps(stored: Resolved, resolved: Resolved, progress: Progress) -> Resolved:
    settings = resolved.settings
    goal = Stop(settings.epochs, settings.desired_acc, None, settings.patience, settings.val_every)
    if not goal.finished(progress):
        return resolved
    if progress.has_stale_scores:
        raise UserError(
            f"With --epochs {settings.epochs}, the run would end in epoch {progress.epoch}, which "
            f"--val-every has not validated.\nGive --epochs {progress.epoch + 1} or more. To score "
            "the model as it is, give --evaluate."
        )
    resolved, unused = without_unused_changes(stored, resolved)
    if unused:
        warn(
            f"the run is finished, so it keeps the {', '.join(unused)} that it was trained with. "
            "To train with other values, choose another --out, or raise --epochs."
        )
    return resolved


def _with_typed_data(
    stored: Settings, steps: Preprocessing, typed: Overrides, call: Invocation
) -> Settings:
    """Apply the changes to a run's data that `resolve_resumed` would refuse or leave half done."""
    if call.evaluate:
        stored = with_replaced_dataset(stored, typed)
    if is_object_name(typed.get("dataset", "")):  # It may stand for a function of DATA.
        stored = stored.model_copy(update={"data": None})
    if steps.tensor_shape:  # These have no effect on training, so they may be given late.
        described = {name: typed[name] for name in own_data.DESCRIBING_TRANSFORM if name in typed}
        stored = stored.model_copy(update=described)
    return without_replaced_paths(stored, typed, call.evaluate)


def _lost_state_notes(
    checkpoint: Checkpoint, before: Settings, now: Settings, group: Group
) -> tuple[str, ...]:
    ranks = checkpoint.get("ranks", ())
    goes_on = len(ranks) == group.size and before.strategy == now.strategy
    if goes_on or len(ranks) < 2 or "weights" not in ranks[0]:
        return ()
    return (f"every rank starts from the mean of the {len(ranks)} saved ranks' weights",)


def _stored(checkpoint: Checkpoint, source: Path | None) -> Resolved:
    unknown = checkpoint["settings"].keys() - Settings.model_fields.keys()
    if unknown:
        raise UserError(
            f"{source} has the setting {min(unknown)}, which this ringdance does not know.\n"
            "Update ringdance."
        )
    settings = Settings(**check_layer(checkpoint["settings"], str(source)))
    return Resolved(settings, checkpoint["rate_rule"], checkpoint["derivation"])


def _with_facts(
    settings: Settings, source: Source, data: Data, val_fraction: float | None
) -> Settings:
    """`settings` with nothing left to detect, so that a resume elsewhere means the same."""
    facts: Overrides = {
        "dataset": data.name,
        "num_classes": len(data.classes),
        "val_fraction": val_fraction,
    }
    facts["pixel_range"] = source.decoding.pixel_range
    if source.location:
        facts["data"] = str(real_path(source.location))
    if settings.stem == "auto":
        facts["stem"] = models.stem_for(settings.input_size)
    return settings.model_copy(update=facts)
