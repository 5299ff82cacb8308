"""The hosts that a launch may use, with their slots: as typed, from a file or from a script."""

import re
import subprocess
from pathlib import Path

from ringdance.disk import limits
from ringdance.disk.reading import cannot_read, read_file
from ringdance.utils import UserError, decode_text, first_line, printable

Slots = dict[str, int]
"""The number of ranks that each host can take, by its name."""

# mpirun's max_slots only limits oversubscribing, which a launch never does.
_HOST = re.compile(
    r"(\w[\w.-]*)(?:(?::|\s+slots\s*=\s*)([1-9]\d{0,5}))?(?:\s+max[_-]slots\s*=\s*\d+)?", re.ASCII
)
_SCRIPT_SECONDS = 30


def parse_hosts(text: str, source: str, default_slots: int | None) -> Slots:
    """Read entries such as `a:4` or `a slots=4`, between commas or on lines of their own."""
    slots: Slots = {}
    lines = (line.partition("#")[0] for line in text.splitlines())
    for entry in filter(None, (entry.strip() for line in lines for entry in line.split(","))):
        found = _HOST.fullmatch(entry)
        count = found and int(found[2] or default_slots or 0)
        if "@" in entry:
            raise UserError(
                f"{source} has `{printable(entry)}`, but horovodrun takes no user's name.\n"
                "Write only the host, and give it a `User` line in ~/.ssh/config."
            )
        if not (found and count):
            raise UserError(
                f"{source} has `{printable(entry)}`, which is not just a host and its slots.\n"
                "Write HOST:SLOTS, as in node1:4, or only the name and give --slots-per-host."
            )
        if found[1].lower() in map(str.lower, slots):
            raise UserError(f"{source} has {found[1]} twice.\nList it once, with all its slots.")
        slots[found[1]] = count
    return slots


def read_hostfile(file: Path, default_slots: int | None) -> Slots:
    """Read the hosts of --hostfile."""
    try:
        text = decode_text(read_file(file, limits.CONFIG_FILE))
    except OSError as error:
        raise cannot_read(error, file, "Check the path of --hostfile.") from error
    except UnicodeDecodeError:
        raise UserError(f"{file} is not Unicode text.\nSave it as UTF-8.") from None
    return parse_hosts(text, str(file), default_slots)


def discover(script: str, default_slots: int | None) -> Slots:
    """Run --host-discovery-script through the shell, as horovodrun does, and read its hosts."""
    source = f"--host-discovery-script {script}"
    try:
        done = subprocess.run(
            script,
            shell=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SCRIPT_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{source} took over {_SCRIPT_SECONDS} s.\nMake it quicker.") from None
    if done.returncode:
        cause = first_line(done.stderr) or f"exit code {done.returncode}"
        raise UserError(
            f"{source} has failed: {cause}.\n"
            "Name a program that prints one HOST:SLOTS on each line, as in ./discover.sh."
        )
    lines = "\n".join(dict.fromkeys(done.stdout.splitlines()))  # horovodrun allows repeats too.
    return parse_hosts(lines, f"The output of {source}", default_slots)
