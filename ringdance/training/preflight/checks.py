"""Settings that cannot work together, on this launch, or on this data."""

import torch

from ringdance import models
from ringdance.config.frames import frame_of, train_frames
from ringdance.config.settings import Invocation, Settings, flag
from ringdance.data.readers.source import is_own_dataset
from ringdance.data.splits import Data
from ringdance.parallel import Group
from ringdance.runs.initial_weights import model_errors
from ringdance.training.own_data import check_dataset_settings
from ringdance.training.preflight.combinations import check_combination
from ringdance.training.preflight.memory_needs import refuse_oversized_synthetic_data
from ringdance.training.preflight.optimizer_check import check_optimizer
from ringdance.training.run_data import source_of
from ringdance.training.sharded_head import refuse_oversized_head
from ringdance.utils import UserError


def check_settings(
    settings: Settings, call: Invocation, group: Group, device: torch.device
) -> None:
    """Raise `UserError` unless the settings can work together on these ranks and this device."""
    with model_errors():
        models.architecture(settings.arch)
    _check_input_settings(settings, call)
    _check_augmentation(settings, call)
    if is_own_dataset(settings.dataset):
        check_dataset_settings(settings, call)
    # Before synthetic data makes a name for each of the classes.
    with model_errors():
        refuse_oversized_head(settings, group, device, will_train=not call.evaluate)
    if settings.dataset == "synthetic":
        refuse_oversized_synthetic_data(settings, call, group)
    is_bf16_on_gpu = settings.precision == "bf16" and device.type == "cuda"
    # GPUs before Ampere only emulate bfloat16. That is too slow to train, but can score a run.
    if is_bf16_on_gpu and not torch.cuda.is_bf16_supported(including_emulation=call.evaluate):
        raise UserError("This GPU has no bfloat16.\nUse --precision fp16.")
    if call.evaluate:
        return
    if settings.global_batch_size < group.size:
        raise UserError(
            f"A global batch of {settings.global_batch_size} leaves some of the {group.size} ranks "
            "without a sample.\nUse fewer ranks, or start a run with a larger batch."
        )
    if settings.lookahead and not settings.ema_decay:
        raise UserError(
            "--lookahead has no average to go on from.\nAdd --ema-decay, or give --no-lookahead."
        )
    if settings.patience and settings.val_every >= settings.epochs > 1:
        raise UserError(
            f"--patience counts validations, and with --val-every {settings.val_every} only the "
            f"last of {settings.epochs} epochs has one.\nLower --val-every, or give --patience 0."
        )
    check_combination(settings, call, group)
    check_optimizer(settings, group.size, device)
    obstacle = group.adasum_obstacle(device) if settings.use_adasum else None
    if obstacle:
        raise UserError(f"{obstacle}.\nChange the launch, or give --no-use-adasum.")


def _check_input_settings(settings: Settings, call: Invocation) -> None:
    if settings.val_resize and settings.resize_mode != "crop":
        raise UserError(
            f"--val-resize goes before a centre crop, and --resize-mode {settings.resize_mode} "
            "shows the whole image.\nLeave out --val-resize, or give --resize-mode crop."
        )
    if (settings.val_resize or settings.image_size) < settings.image_size:
        raise UserError(
            f"--val-resize {settings.val_resize} leaves less than the {settings.image_size} pixels "
            "of --image-size to cut out.\nRaise the one, or lower the other."
        )
    smallest, final = train_frames(settings)
    if smallest.height > final.height:
        raise UserError(
            f"--start-size {settings.start_size} is above the {final} pixels that images grow to.\n"
            "Lower it, or raise --train-size."
        )
    if settings.cutout >= min(smallest.shape) and not smallest.is_square:
        raise UserError(
            f"--cutout {settings.cutout} does not fit into images of {smallest} pixels.\nLower it."
        )
    if settings.cutout >= min(smallest.shape):
        raise UserError(
            f"--cutout {settings.cutout} would erase whole images of {smallest} pixels.\nLower it."
        )
    if settings.val_fraction and (settings.val_dir or settings.dataset == "synthetic"):
        other = "--val-dir" if settings.val_dir else "--dataset synthetic"
        raise UserError(
            f"--val-fraction and {other} each give validation images.\nKeep one of the two."
        )
    if settings.test_fraction and settings.dataset == "synthetic":
        raise UserError(
            "--dataset synthetic is noise, from which --test-fraction can hold out no test.\n"
            "Leave it out, or try it on --dataset demo."
        )
    if call.preload and not source_of(settings, call).pack:
        raise UserError(
            "--preload copies a pack, and the data is none.\n"
            "Make one with `ringdance data pack DATA PACK`, and train on PACK."
        )


def _check_augmentation(settings: Settings, call: Invocation) -> None:
    if call.evaluate:
        return
    if call.loader == "dali" and settings.trivial_augment:
        raise UserError(
            "--loader dali has no TrivialAugment.\nGive --no-trivial-augment or --loader standard."
        )
    for name in ("warp", "rand_augment"):
        if call.loader == "dali" and getattr(settings, name):
            raise UserError(
                f"--loader dali has no {flag(name)}.\nGive {flag(name)} 0 or --loader standard."
            )
    if call.loader == "dali" and settings.augment:
        raise UserError(
            "--loader dali cannot call your own augmentation.\n"
            "Leave out --augment, or give --loader standard."
        )
    if settings.dataset == "synthetic" and settings.augment:
        raise UserError(
            "--dataset synthetic is noise that no loader touches, so --augment would have no "
            "effect.\nLeave it out, or try it on --dataset demo."
        )


def check_fit(settings: Settings, data: Data) -> None:
    """Raise `UserError` unless the settings can train on this data."""
    if len(data.classes) < 2:
        raise UserError(
            "The data has a single class, so there is nothing to learn.\n"
            "Check its labels, or the attribute `classes` of your Dataset."
        )
    if settings.global_batch_size > len(data.train) and settings.probe != "only":
        raise UserError(
            f"The global batch of {settings.global_batch_size} is more than the {len(data.train)} "
            "training images, so an epoch would have no step.\n"
            f"Lower -b, or give --global-batch-size {len(data.train)} or less."
        )
    size = min(frame_of(settings).at(data.decoded_size or settings.image_size).shape)
    if settings.crop_padding >= size:
        raise UserError(
            f"{flag('crop_padding')} {settings.crop_padding} can shift the whole image out of view."
            f"\nUse less than {size}."
        )
