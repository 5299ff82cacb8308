"""The repeated blocks of any network, such as a transformer's layers, and its kind."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .classifier import ProjectedClassifier

_CONTAINERS = (nn.Sequential, nn.ModuleList)
_WEIGHT_LAYERS = (nn.Linear, nn.Conv2d)


def blocks_of(model: nn.Module) -> list[str]:
    """Return the names of the blocks, from the input to the output.

    Blocks are modules of one class that lie in a list, and have several layers with weights. Where
    such lists nest, as blocks do in stages, the innermost counts.
    """
    found = []
    for path, container in model.named_modules():
        if not isinstance(container, _CONTAINERS):
            continue
        members = {name: child for name, child in container.named_children() if _layers_in(child)}
        if len(set(map(type, members.values()))) == 1:
            found += [f"{path}.{name}".lstrip(".") for name in members if _is_block(members[name])]
    return [path for path in found if not any(other.startswith(f"{path}.") for other in found)]


def _layers_in(module: nn.Module) -> int:
    return len(_weight_layers(module))


def _weight_layers(module: nn.Module) -> list[str]:
    """A projection to the embedding belongs to the classifier, and is no layer of its own."""
    layers = dict(module.named_modules())
    projections = [m.projection for m in layers.values() if isinstance(m, ProjectedClassifier)]
    return [
        path
        for path, layer in layers.items()
        if isinstance(layer, _WEIGHT_LAYERS) and layer not in projections
    ]


def _is_block(module: nn.Module) -> bool:
    return not isinstance(module, _CONTAINERS) and _layers_in(module) > 1


def depths_from_output(model: nn.Module) -> dict[str, int]:
    """Count for each parameter, by its name, the steps from the end of the network.

    What follows the last block has 0, the last block has 1, and the stem has the most. In a
    network without blocks, each layer but the last counts as one.
    """
    blocks = blocks_of(model) or _weight_layers(model)[:-1]
    number_of = {
        parameter: number
        for number, path in enumerate(blocks)
        for parameter in model.get_submodule(path).parameters()
    }
    depths, between = {}, len(blocks) + 1
    for name, parameter in model.named_parameters():
        if parameter in number_of:
            depths[name] = len(blocks) - number_of[parameter]
            between = depths[name] - 1  # A layer between two blocks belongs to the later one.
        else:
            depths[name] = between
    return depths


def last_layers(model: nn.Module, block_count: int) -> list[str]:
    """Name the modules that make up the last `block_count` blocks and all that follows them."""
    depths, found = depths_from_output(model), []
    for path, module in model.named_modules():
        own = [depths.get(name, 0) for name, _ in module.named_parameters(path)]
        if own and max(own) <= block_count:
            found.append(path)
    return [path for path in found if not path or path.rpartition(".")[0] not in found]


def is_transformer(model: nn.Module) -> bool:
    """Tell whether the network has attention and no BatchNorm."""
    layers = list(model.modules())
    has_attention = any("Attention" in type(layer).__name__ for layer in layers)
    return has_attention and not any(isinstance(layer, _BatchNorm) for layer in layers)
