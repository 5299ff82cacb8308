"""In place of ssh and sshd between the hosts of `machines.py`, so that a cut link cuts it too.

python -I remote_shell.py serve ADDRESS
python -I remote_shell.py [SSH'S OPTIONS] ADDRESS COMMAND ...

It asks for no password, and so belongs only in network namespaces that reach nothing else.
A command has two connections: one for stdin and stdout, and one for stderr and the exit code.
"""

import contextlib
import json
import os
import socket
import sys
import threading

_PORT = 2222
_EXIT = b"\0exit "


def serve(address: str) -> None:
    import subprocess

    def run(control: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), control:
            command = json.loads(control.makefile().readline())
            with socket.create_server((address, 0)) as listener:
                control.sendall(b"%5d" % listener.getsockname()[1])
                data, _ = listener.accept()
            with data:
                streams = {"stdin": data, "stdout": data, "stderr": control}
                child = subprocess.Popen(command, shell=True, **streams)  # type: ignore[call-overload]
            control.sendall(_EXIT + b"%d" % (child.wait() % 256))

    with socket.create_server((address, _PORT)) as server:
        print("ready", flush=True)
        while True:
            threading.Thread(target=run, args=(server.accept()[0],), daemon=True).start()


def _send_input(data: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := os.read(0, 2**20):
            data.sendall(chunk)
        data.shutdown(socket.SHUT_WR)


def _show_output(data: socket.socket) -> None:
    with contextlib.suppress(OSError), data:
        while chunk := data.recv(2**20):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()


def call(words: list[str]) -> int:
    address, seconds = None, 30.0
    while words[0].startswith("-") or address is None:
        word = words.pop(0)
        if word in ("-o", "-p", "-i"):
            name, _, value = words.pop(0).partition("=")
            seconds = float(value) if name == "ConnectTimeout" else seconds
        elif not word.startswith("-"):
            address = word
    control = socket.create_connection((address, _PORT), seconds)
    control.sendall(json.dumps(" ".join(words)).encode() + b"\n")
    control.settimeout(None)
    data = socket.create_connection((address, int(control.recv(5, socket.MSG_WAITALL))))
    threading.Thread(target=_send_input, args=(data,), daemon=True).start()
    output = threading.Thread(target=_show_output, args=(data,), daemon=True)
    output.start()
    errors, _, code = control.makefile("rb").read().partition(_EXIT)
    output.join()
    os.write(2, errors)
    return int(code or 255)


def main() -> int:
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    try:
        return call(sys.argv[1:])
    except (OSError, ValueError) as error:
        print(f"ssh: {error}", file=sys.stderr)
        return 255


if __name__ == "__main__":
    os._exit(main())  # The thread that reads stdin never ends by itself.
