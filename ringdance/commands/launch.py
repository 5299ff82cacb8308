"""Train with Horovod, and carry on after lost ranks and hosts.

The job goes on exactly from its last checkpoint, on the hosts that answer, and grows again when
others return. All hosts need ssh without a password, and the same paths for Python and the data.
"""

import argparse
import functools
import importlib.util
import math
import secrets
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringdance.commands.data_options import at_least, path
from ringdance.config.ranges import MOST_RANKS
from ringdance.utils import UserError

if TYPE_CHECKING:
    from ringdance.elastic.host_lists import Slots

EXAMPLES = """\
  ringdance launch -np 4 -- photos --out run
  ringdance launch -np 12 --min-np 8 -H a:4,b:4,c:4 -- /data/imagenet --out /scratch/run
  ringdance launch -np 8 --max-np 32 --host-discovery-script ./hosts.sh -- photos --out run"""
TAKES_TRAINER_FLAGS = True  # Only to say where they belong.
_MOST_SECONDS = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `ringdance launch`. They mean what they do for horovodrun."""
    parser.usage = "%(prog)s -np N [FLAGS] -- DATA [FLAGS OF THE TRAINER]"
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="DATA ...", help="Give these to the trainer."
    )
    _add_hosts(parser.add_argument_group("Ranks and hosts"))
    _add_patience(parser.add_argument_group("Restarts"))
    _add_connections(parser.add_argument_group("Connections"))


def _add_hosts(section: argparse._ArgumentGroup) -> None:
    add_count = functools.partial(section.add_argument, type=at_least(1, MOST_RANKS), metavar="N")
    add_count(
        "-np",
        "--num-proc",
        required=True,
        help="The number of ranks. A new run scales its batch and learning rate for it.",
    )
    add_count("--min-np", "--min-num-proc", help="The fewest ranks to go on with. Default: -np.")
    add_count("--max-np", "--max-num-proc", help="The most ranks to grow to. Default: -np.")
    add_count("--slots-per-host", help="The slots of each host that is listed without a number.")
    sources = section.add_mutually_exclusive_group()
    sources.add_argument(
        "-H", "--hosts", help="The hosts and their slots, as in a:4,b:4. The default is this host."
    )
    sources.add_argument(
        "-hostfile", "--hostfile", type=path, metavar="FILE", help="Read the hosts from this file."
    )
    sources.add_argument(
        "--host-discovery-script",
        metavar="COMMAND",
        help="Run this every 5 s. It prints one HOST:SLOTS on each line.",
    )


def _add_patience(section: argparse._ArgumentGroup) -> None:
    add_time = functools.partial(
        section.add_argument, type=at_least(1, _MOST_SECONDS), metavar="SECONDS"
    )
    section.add_argument(
        "--max-restarts",
        "--reset-limit",
        type=at_least(0),
        default=20,
        metavar="K",
        help="Give up after this many restarts for failures. The default is 20.",
    )
    add_time(
        "--host-timeout",
        type=at_least(2, _MOST_SECONDS),
        default=15,
        help="A host is lost if it does not answer for this long. The default is 15.",
    )
    add_time(
        "--elastic-timeout",
        default=600,
        help="Wait this long for --min-np slots to answer, or for a copy of the run. The "
        "default is 600.",
    )
    add_time(
        "--start-timeout",
        default=120,
        help="Wait this long for horovodrun to start the ranks. The default is 120.",
    )
    add_time(
        "--blacklist-cooldown-range",
        nargs=2,
        default=(60, 3600),
        help="Leave a host that keeps failing out for the first time, which doubles up to the "
        "second. The default is 60 3600.",
    )


def _add_connections(section: argparse._ArgumentGroup) -> None:
    section.add_argument(
        "-p", "--ssh-port", type=at_least(1, 65535), metavar="PORT", help="The port of ssh."
    )
    section.add_argument(
        "-i", "--ssh-identity-file", type=path, metavar="FILE", help="The private key for ssh."
    )
    section.add_argument(
        "--network-interfaces",
        "--network-interface",
        metavar="NAMES",
        help="The network interfaces that the ranks use, separated by commas.",
    )
    section.add_argument(
        "--mpi-args", metavar="FLAGS", help='Further flags for mpirun, as in --mpi-args="-x NAME".'
    )


def run(options: argparse.Namespace) -> int:
    """Supervise the job until it ends, and return the exit code."""
    if sys.platform != "linux" or not importlib.util.find_spec("horovod"):
        raise UserError(
            "ringdance launch needs Horovod, on Linux.\n"
            "Build it with `ringdance install-horovod`, or use torchrun --max-restarts."
        )
    if options.trainer_flags:
        raise UserError(
            f"ringdance launch has no flag {options.trainer_flags[0]}.\nPut DATA and the trainer's "
            "flags after --, as in: ringdance launch -np 4 -- photos --out run"
        )
    if options.ssh_identity_file and not options.ssh_identity_file.is_file():
        raise UserError(f"There is no key {options.ssh_identity_file}.\nCheck the path of -i.")
    from ringdance.elastic.cluster import Cluster
    from ringdance.elastic.gathering import RankCounts
    from ringdance.elastic.hosts import Launch
    from ringdance.elastic.job import plan_job
    from ringdance.elastic.supervisor import Patience, Supervisor

    planned = options.num_proc
    counts = RankCounts(planned, options.min_np or planned, options.max_np or planned)
    if not counts.least <= planned <= counts.most:
        raise UserError(
            f"-np {planned} is not between --min-np {counts.least} and --max-np {counts.most}.\n"
            "Correct one of them."
        )
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    job = plan_job(words, _horovodrun_flags(options), counts)
    launch = Launch(secrets.token_hex(8), job.folder, _ssh_flags(options), options.host_timeout)
    patience = Patience(options.max_restarts, options.elastic_timeout, options.start_timeout)
    least, most = sorted(options.blacklist_cooldown_range)
    find_hosts, may_change = _host_finder(options), bool(options.host_discovery_script)
    with Cluster(launch, find_hosts, may_change, (least, most)) as cluster:
        return Supervisor(job, launch, cluster, counts, patience).run()


def _host_finder(options: argparse.Namespace) -> Callable[[], "Slots"]:
    from ringdance.elastic.host_lists import discover, parse_hosts, read_hostfile

    if options.host_discovery_script:
        return functools.partial(discover, options.host_discovery_script, options.slots_per_host)
    slots = {"localhost": options.num_proc}
    if options.hostfile:
        slots = read_hostfile(options.hostfile, options.slots_per_host)
    elif options.hosts is not None:
        slots = parse_hosts(options.hosts, "-H", options.slots_per_host)
    if sum(slots.values()) < options.num_proc:
        raise UserError(
            f"-np is {options.num_proc}, but the hosts' slots add up to {sum(slots.values())}.\n"
            "Lower it, or list more hosts or slots."
        )
    return lambda: slots


def _ssh_flags(options: argparse.Namespace) -> list[str]:
    flags = ["-T", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=accept-new"]
    flags += ["-o", "ControlPath=none"]  # A shared connection stays dead long after a cut.
    flags += ["-o", f"ConnectTimeout={math.ceil(options.host_timeout / 2)}"]
    for name, value in (("-p", options.ssh_port), ("-i", options.ssh_identity_file)):
        flags += [name, str(value)] if value else []
    return flags


def _horovodrun_flags(options: argparse.Namespace) -> list[str]:
    names = ("ssh_port", "ssh_identity_file", "network_interfaces", "mpi_args", "start_timeout")
    given = {name.replace("_", "-"): getattr(options, name) for name in names}
    return [f"--{name}={value}" for name, value in given.items() if value]
