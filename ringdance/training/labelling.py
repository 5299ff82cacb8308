"""The settings that depend on how the data is labelled: one class for each image, or any number."""

from ringdance.config.settings import Overrides, Settings
from ringdance.data.splits import Data
from ringdance.utils import UserError

_SINGLE_LABEL_LOSSES = ("cross_entropy", "class_weighted", "one_vs_rest")
_MULTI_LABEL_LOSS = "binary_cross_entropy"


def with_labelling(settings: Settings, typed: Overrides, data: Data) -> Settings:
    """Give a new run the loss and the best metric that suit its data, unless they are typed."""
    is_multi_label = data.label_sets is not None
    facts: Overrides = {"multi_label": is_multi_label}
    if "multi_label" in typed:
        check_same_labelling(settings, data)
    if is_multi_label and "loss" not in typed:
        facts["loss"] = _MULTI_LABEL_LOSS
    if is_multi_label:
        _refuse_single_label_settings(settings)
    if settings.best_metric is None and settings.open_set:
        facts["best_metric"] = "recall_at_1"
    elif settings.best_metric is None:
        facts["best_metric"] = "map" if is_multi_label else "top1"
    return settings.model_copy(update=facts)


def _refuse_single_label_settings(settings: Settings) -> None:
    for flag, is_given, off in (
        ("--margin", settings.margin != "none", "--margin none"),
        ("--open-set", settings.open_set, "--no-open-set"),
    ):
        if is_given:
            raise UserError(
                f"{flag} needs one class for each image, and the data is multi-label.\nGive {off}."
            )


def check_same_labelling(settings: Settings, data: Data) -> None:
    """Raise `UserError` unless the run and the data are both multi-label, or neither is."""
    if settings.multi_label and data.label_sets is None:
        raise UserError(
            "A run with --multi-label reads each image's labels from a table, and this data has "
            "one class for each image.\nName a table with --labels. It needs a column of 0 and 1 "
            "for each class, or one column that lists the names."
        )
    if settings.multi_label:
        _refuse_single_label_settings(settings)
    if data.label_sets is not None and not settings.multi_label:
        raise UserError(
            "The data is multi-label, and the run has one class for each image.\n"
            "Name other data, or start a new run with --multi-label."
        )


def check_loss(settings: Settings) -> None:
    """Raise `UserError` unless the loss suits the labels and --class-balance."""
    if settings.multi_label:
        _check_multi_label(settings)
    elif settings.loss == _MULTI_LABEL_LOSS and settings.margin != "none":
        raise UserError(
            f"--loss {_MULTI_LABEL_LOSS} cannot take a --margin, which sets one true class apart "
            "from all others.\nLeave out --loss, or give --margin none."
        )
    elif settings.loss == _MULTI_LABEL_LOSS:
        raise UserError(
            f"--loss {_MULTI_LABEL_LOSS} takes any number of labels for each image.\n"
            "Add --multi-label and name a table of labels, or give --loss one_vs_rest."
        )
    if settings.loss == "class_weighted" and settings.class_balance != "none":
        raise UserError(
            f"--loss class_weighted and --class-balance {settings.class_balance} would make up "
            "for the uneven classes twice.\nKeep one of the two."
        )


def _check_multi_label(settings: Settings) -> None:
    if settings.enable_model_parallel:
        raise UserError(
            "--multi-label does not combine with --enable-model-parallel, whose classifier gives "
            "each image one class.\nLeave out --enable-model-parallel."
        )
    if settings.loss in _SINGLE_LABEL_LOSSES:
        raise UserError(
            f"--loss {settings.loss} needs one class for each image, and the data is multi-label.\n"
            "Leave it out. For uneven classes, give --class-balance loss."
        )
    if settings.class_balance == "loss" and settings.loss != _MULTI_LABEL_LOSS:
        raise UserError(
            f"--class-balance loss weighs each class of an image, and the loss {settings.loss} "
            "gives one value for all of them.\nGive --class-balance sampler, or weigh the classes "
            "in your loss, which gets their sizes in an argument named class_counts."
        )
