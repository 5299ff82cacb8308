"""Connects this process to the other ranks, through Horovod or through torch.distributed."""

import os
from typing import TYPE_CHECKING

from ringdance.config.foreign_flags import Launch
from ringdance.config.launcher import launcher_rank, launcher_size, refuse_lone_ranks
from ringdance.config.settings import Overrides
from ringdance.runtime.rendezvous import Rendezvous, find_rendezvous, gloo_interface
from ringdance.runtime.watchdog import CONNECTING_REMEDY, Watchdog
from ringdance.utils import RunError, UserError, first_line, say

if TYPE_CHECKING:
    from ringdance.parallel import Group


def _announce(rank: int, size: int) -> None:
    """Print a line on rank 0, so that a job which hangs while connecting is not silent."""
    if rank == 0 and size > 1:
        say(f"connecting {size} ranks")


def join_horovod(flags: Overrides, watchdog: Watchdog, for_one_run: bool = True) -> "Group":
    """Initialise Horovod, and return the group of all ranks. All ranks must call it.

    `for_one_run` tunes Horovod for the run that `flags` describe, and may exit on an error. Without
    it, the connection suits any run, since Horovod cannot start a second time.
    """
    launch = flags.get("launch", Launch())
    if os.environ.get("HOROVOD_ELASTIC", "0") != "0":
        raise UserError(
            "Horovod's elastic mode repeats and skips samples when ranks come and go.\n"
            "Give the same flags to `ringdance launch`, which goes on exactly: "
            "ringdance launch -np N --min-np M ... -- DATA [FLAGS]"
        )
    has_flags_of_main = launch != Launch(gpu=launch.gpu)  # Of these flags, only --gpu works here.
    if has_flags_of_main:
        raise UserError(
            "--multiprocessing-distributed, --dist-url, --dist-backend and the flags for ranks are "
            "for main.py.\nLeave them out: here the launcher connects the ranks."
        )
    _announce(launcher_rank(), launcher_size())
    # These load torch, which takes seconds that --help and a mistyped flag should not wait for.
    from ringdance.parallel import HorovodUnavailable, UnsuitableMpi, start_horovod
    from ringdance.runs.early_settings import guess_settings, may_split_ranks, sums_gradients

    guess = guess_settings(flags) if for_one_run else None
    known = guess or flags
    try:
        with watchdog.connecting():
            group = start_horovod(
                sums_gradients=sums_gradients(known) or not for_one_run,
                sums_in_layers=bool(known.get("sync_bn")),
                may_split=may_split_ranks(guess),
            )
    except UnsuitableMpi as cause:
        # All ranks have this error, and MPI ends when rank 0 has said it.
        if for_one_run and launcher_rank() != 0:
            raise SystemExit(UserError.exit_code) from cause
        raise UserError(str(cause)) from cause
    except HorovodUnavailable as cause:
        raise RunError(
            f"Horovod or MPI cannot be loaded: {cause}.\n"
            "Build them with `ringdance install-horovod`, or in a checkout with scripts/install.sh "
            "(add --rebuild if that was done before). To train without them, run ringdance-train "
            "or main.py."
        ) from cause
    try:
        refuse_lone_ranks(group.size)
    except RunError:
        group.close()
        raise
    return group


def join_as_launched(
    watchdog: Watchdog, flags: Overrides | None = None, for_one_run: bool = True
) -> "Group":
    """Join through torch.distributed if the launcher has set its variables, or else Horovod."""
    flags = flags or {}
    meeting = find_rendezvous(Launch())
    if meeting:
        return join_torch(meeting, None, flags.get("device") == "cpu", watchdog)
    return join_horovod(flags, watchdog, for_one_run)


def join_torch(
    meeting: Rendezvous | None, backend: str | None, on_cpus: bool, watchdog: Watchdog
) -> "Group":
    """Initialise torch.distributed, and return the group of all ranks. All ranks must call it.

    Without a `meeting`, the group is this process alone. `backend` is the value of --dist-backend.
    """
    if meeting is None:
        refuse_lone_ranks(group_size=1)
    else:
        _announce(meeting.rank, meeting.size)
    # torch takes seconds to import, which --help and a mistyped flag should not wait for.
    import torch

    from ringdance.parallel import SoloGroup, start_torch

    if meeting is None:
        return SoloGroup()
    has_nccl = not on_cpus and torch.cuda.is_available() and torch.distributed.is_nccl_available()
    if backend == "nccl" and not has_nccl:
        raise UserError("--dist-backend nccl needs GPUs, and a torch with NCCL.\nLeave it out.")
    if meeting.host:
        interface = gloo_interface(meeting.host)
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    use_nccl = has_nccl and backend != "gloo"
    try:
        with watchdog.connecting():
            return start_torch(
                meeting.url,
                meeting.rank,
                meeting.size,
                meeting.local_rank,
                use_nccl,
                watchdog.connecting_seconds,
            )
    except (RuntimeError, OSError) as error:
        cause = first_line(error)
        raise RunError(f"The ranks did not connect: {cause}.\n{CONNECTING_REMEDY}") from error
