"""The end of a run's network under --embedding-size and --margin."""

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ringdance import models
from ringdance.config.settings import Settings
from ringdance.parallel import MARGINS, CosineLinear, Margin
from ringdance.utils import UserError

_PROJECTION_SEED = 2**32  # Added to the run's seed, so that its rows are not the classifier's.


def margin_of(settings: Settings) -> Margin | None:
    """Return the run's margin, if it has one."""
    if settings.margin == "none":
        return None
    kind = MARGINS[settings.margin]
    size = kind.size if settings.margin_size is None else settings.margin_size
    return kind(size, settings.margin_scale)


def has_embedding_head(settings: Settings) -> bool:
    """Return whether the network ends in other layers than its own classifier."""
    return settings.margin != "none" or settings.embedding_size > 0


def classifier_name(settings: Settings) -> str:
    """Name the layer that has a row for each class. It is empty if a user's network has none."""
    name = models.architecture(settings.arch).classifier
    return f"{name}.classifier" if name and settings.embedding_size else name


def is_plain_linear(layer: nn.Module) -> bool:
    """Return whether `layer` is an `nn.Linear` that computes nothing more."""
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer).forward is nn.Linear.forward and not (has_hooks or is_parametrized(layer))


def put_embedding_head(model: nn.Module, settings: Settings, class_count: int) -> None:
    """Replace the classifier of `model` by the layers that the settings ask for."""
    chosen = models.architecture(settings.arch)
    replaced = model.get_submodule(chosen.classifier)
    if len(chosen.classifiers) != 1 or not is_plain_linear(replaced):
        raise needs_linear_end(settings)
    assert isinstance(replaced, nn.Linear)
    features, margin = settings.embedding_size or replaced.in_features, margin_of(settings)
    if margin:
        classifier = nn.utils.skip_init(CosineLinear, features, class_count, margin)
    else:
        classifier = nn.utils.skip_init(nn.Linear, features, class_count, replaced.bias is not None)
    models.fill_classifier(classifier, settings.seed, settings.classifier_std)
    head: nn.Module = classifier
    if settings.embedding_size:
        projection = nn.utils.skip_init(nn.Linear, replaced.in_features, features)
        models.fill_classifier(projection, settings.seed + _PROJECTION_SEED)
        head = models.ProjectedClassifier(projection, classifier)
    model.set_submodule(chosen.classifier, head.to(replaced.weight))


def needs_linear_end(settings: Settings) -> UserError:
    """Return the error for a network that cannot take a margin or a projection."""
    flag = "--embedding-size" if settings.margin == "none" else "--margin"
    return UserError(
        f"{models.short_name(settings.arch)} does not end in one plain linear layer, which {flag} "
        "would replace.\nChoose a network that returns its last nn.Linear's output, or give "
        "--margin none --embedding-size 0."
    )
