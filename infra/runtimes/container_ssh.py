"""A local socket that leads to a container engine on another machine, through OpenSSH.

docker-py's own `ssh://` transport reads a pipe, on which no timeout applies, and always passes `-p 22`.
"""

import contextlib
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from omnigrpo.infra.runtimes.programs import end_child, start_child

# These end a stream, such as a log's, whose machine has been silent for a minute.
KEEP_ALIVE = ("-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=4")


class SshTunnel:
    """Each connection to `address` gets an `ssh` of its own, with the user's own settings and keys."""

    def __init__(self, remote: str):
        # ssh takes the user and the port from such an address, and from its config where it has none.
        self._command = ["ssh", *KEEP_ALIVE, "--", remote, "docker system dial-stdio"]
        # Only its owner can enter it. A socket's path may not pass 107 bytes: TMPDIR could be too long.
        self._folder = tempfile.TemporaryDirectory(prefix="omnigrpo-", dir="/tmp")
        self._errors = Path(self._folder.name, "errors")
        self._errors.touch()
        self._listener = socket.create_server(f"{self._folder.name}/engine", family=socket.AF_UNIX)
        self.address = f"unix://{self._listener.getsockname()}"
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def last_error(self) -> str:
        """The last line that ssh or the remote command printed."""
        return self._errors.read_text(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self._folder.cleanup()

    def _serve(self) -> None:
        children: list[subprocess.Popen[bytes]] = []
        with contextlib.suppress(OSError):  # from `close`
            while True:
                with self._listener.accept()[0] as connection, self._errors.open("a") as errors:
                    children = [child for child in children if child.poll() is None]
                    try:
                        ends = {"stdin": connection, "stdout": connection, "stderr": errors}
                        children.append(start_child(self._command, **ends))
                    except OSError as error:
                        print(error, file=errors)
        for child in children:
            end_child(child)
