"""A daemon of the checks' own, in their state folder."""

from __future__ import annotations

import http.client
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

from harness.peer import PROGRAM
from harness.trial import Trial, eventually


class Daemon:
    """It runs until the check ends, or until stop."""

    def __init__(self, t: Trial, config: str = "") -> None:
        self.uuid = t.card.uuid
        file = t.folder / "daemon.toml"
        file.write_text(Path(os.environ["GPU_SHARED_CONFIG"]).read_text() + "\n" + config)
        self.process = subprocess.Popen([PROGRAM, "--config", str(file), "daemon"])
        t.cleanup.callback(self.stop)
        if not eventually(self.answers, 20):
            raise RuntimeError("the daemon did not start")

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
        # While this file is there, exec waits for a daemon.
        Path(os.environ["GPU_SHARED_STATE_DIR"], "daemon.lock").unlink(missing_ok=True)

    def call(self, method: str, path: str, body: object = None) -> Any:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(os.path.join(os.environ["GPU_SHARED_STATE_DIR"], "daemon.sock"))
            connection.request(method, path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            answer = json.load(response)
        if response.status != 200:
            raise RuntimeError(f"{method} {path}: {answer['message']}")
        return answer

    def answers(self) -> bool:
        try:
            return bool(self.card())
        except OSError:
            return False

    def card(self) -> dict[str, Any]:
        """Return the card's entry in the status."""
        return next(g for g in self.call("GET", "/v1/status")["gpus"] if g["uuid"] == self.uuid)

    def cpu_seconds(self) -> float:
        with open(f"/proc/{self.process.pid}/stat") as stat:
            fields = stat.read().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
