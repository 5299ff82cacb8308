"""Starting each residual block as its shortcut alone (Goyal et al. 2017)."""

from torch import nn


def zero_init_residuals(model: nn.Module) -> None:
    """Set the scale of the norm that ends each residual branch to zero.

    Pre-activation blocks are left alone: a ReLU follows their last norm, and would pass no
    gradient from zero.
    """
    for block in model.modules():
        if hasattr(type(block), "zero_init_last"):  # The zoo's own blocks, and timm's.
            block.zero_init_last()  # type: ignore[operator]
            continue
        norm = _end_of_torchvision_branch(block)
        if isinstance(norm, nn.BatchNorm2d):
            nn.init.zeros_(norm.weight)


def _end_of_torchvision_branch(block: nn.Module) -> nn.Module | None:
    from torchvision.models import regnet, resnet

    if isinstance(block, resnet.BasicBlock):
        return block.bn2
    if isinstance(block, resnet.Bottleneck):
        return block.bn3
    if isinstance(block, regnet.ResBottleneckBlock):
        return block.f.c[1]
    # MobileNets, EfficientNets and MNASNet add the input only where the shapes allow it.
    if getattr(block, "use_res_connect", False) or getattr(block, "apply_residual", False):
        branch = next(block.children())
        return list(branch.modules())[-1]
    return None
