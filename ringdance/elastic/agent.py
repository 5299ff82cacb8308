"""The program that the supervisor runs on a host: python -m ringdance.elastic.agent TASK ..."""

import sys
from pathlib import Path

from ringdance.elastic import copies
from ringdance.elastic.guard import guard
from ringdance.elastic.messages import send_message


def main() -> int:
    """Do one task, whose result is a message on stdout. A failure is a line on stderr."""
    task, folder, *arguments = sys.argv[1:]
    run, stdin, stdout = Path(folder), sys.stdin.buffer, sys.stdout.buffer
    try:
        if task == "guard":
            guard(run, launch_id=arguments[0], lease_seconds=float(arguments[1]))
        elif task == "survey":
            send_message(stdout, {"copy": copies.survey(run), "is_busy": copies.is_busy(run)})
        elif task == "send":
            copies.send(run, stdout, is_at_rest=arguments == ["at-rest"])
        else:
            send_message(stdout, {"copy": copies.receive(run, stdin)})
    except (OSError, ValueError) as error:
        print(getattr(error, "strerror", None) or error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
