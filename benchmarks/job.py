"""One entrant's running job: started once, frozen between turns, and always cleaned up."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from select import select
from typing import Any

import psutil

from benchmarks.entrants import COMMON_ENVIRONMENT, Entrant
from benchmarks.peers import CHECKOUT

REPLY_DEADLINE_SECONDS = 180
EXIT_DEADLINE_SECONDS = 5
LIVENESS_POLL_SECONDS = 0.5


class EntrantError(Exception):
    """An entrant crashed, hung or gave a wrong result."""


class Job:
    """Use `running` to get one."""

    def __init__(self, entrant: Entrant, scratch: Path) -> None:
        self._entrant = entrant
        self._scratch = scratch
        self._log = scratch / "log"
        self._launchers: list[psutil.Popen] = []
        self._processes: list[psutil.Process] = []  # Parents before their children.
        self._connections: list[socket.socket] = []
        self.versions: dict[str, str] = {}

    def start(self, ranks: int) -> None:
        environment = os.environ | COMMON_ENVIRONMENT | dict(self._entrant.environment)
        environment["BENCHMARK_SCRATCH"] = str(self._scratch)
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("ab") as log:
            listener.bind(str(self._scratch / "referee"))
            listener.listen(ranks)
            for command in self._entrant.commands(ranks):
                self._launch(command, environment, log.fileno())
            deadline = time.monotonic() + REPLY_DEADLINE_SECONDS
            for _ in range(ranks):
                self._wait_for([listener], deadline)
                self._connections.append(listener.accept()[0])
        description = self._exchange("describe", {})[0]
        self._find_processes()
        self._freeze()
        # A launcher that does not match the MPI library starts every process as a job of one.
        if description["size"] != ranks:
            raise self._failure(f"started a job of {description['size']} ranks, not {ranks}")
        self.versions = description["versions"]

    def ask(self, request: str, **arguments: Any) -> list[Any]:
        """Wake the job for one request, and return every rank's answer."""
        self._thaw()
        answers = self._exchange(request, arguments)
        self._freeze()
        return answers

    def stop(self) -> None:
        """Let the ranks exit by themselves, so that MPI removes its files; then kill the rest."""
        self._find_processes()
        try:
            for connection in self._connections:
                connection.close()
            self._thaw()
            psutil.wait_procs(self._launchers, timeout=EXIT_DEADLINE_SECONDS)
        finally:
            self._for_each(self._processes, psutil.Process.kill)
            psutil.wait_procs(self._launchers, timeout=EXIT_DEADLINE_SECONDS)

    def _launch(self, command: list[str], environment: dict[str, str], log: int) -> None:
        try:
            launcher = psutil.Popen(
                command,
                cwd=CHECKOUT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only us, and we stop jobs in order.
            )
        except OSError as error:
            raise self._failure(f"could not be started: {error}") from error
        self._launchers.append(launcher)

    def _find_processes(self) -> None:
        # Those found earlier stay, since a launcher that has died no longer leads to its ranks.
        found = [*self._launchers, *self._processes]
        self._for_each(self._launchers, lambda one: found.extend(one.children(recursive=True)))
        self._processes = list(dict.fromkeys(found))

    def _freeze(self) -> None:
        # Blocking on our socket is not enough: Horovod's second thread never rests. Launchers are
        # frozen first and thawed last, so that they never see a stopped rank.
        self._for_each(self._processes, psutil.Process.suspend)

    def _thaw(self) -> None:
        self._for_each(self._processes[::-1], psutil.Process.resume)

    @staticmethod
    def _for_each(processes: list[Any], action: Callable[[psutil.Process], None]) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def _exchange(self, request: str, arguments: dict[str, Any]) -> list[Any]:
        deadline = time.monotonic() + REPLY_DEADLINE_SECONDS
        received = dict.fromkeys(self._connections, b"")
        answers = []
        try:
            for connection in self._connections:
                connection.sendall(json.dumps([request, arguments]).encode() + b"\n")
            while received:
                connection = self._wait_for(list(received), deadline)
                chunk = connection.recv(4096)
                if not chunk:
                    raise ConnectionResetError
                received[connection] += chunk
                if chunk.endswith(b"\n"):
                    answers.append(self._answer_in(received.pop(connection)))
        except ConnectionError as error:
            # The rank's traceback is still on its way through the launcher.
            psutil.wait_procs(self._launchers, timeout=EXIT_DEADLINE_SECONDS)
            raise self._failure("lost a rank") from error
        return answers

    def _answer_in(self, line: bytes) -> Any:
        reply = json.loads(line)
        if "wrong" in reply:
            raise EntrantError(f"{self._entrant.title} gave a wrong result: {reply['wrong']}")
        return reply["result"]

    def _wait_for(self, sockets: list[socket.socket], deadline: float) -> socket.socket:
        while not (readable := select(sockets, [], [], LIVENESS_POLL_SECONDS)[0]):
            if any(launcher.poll() is not None for launcher in self._launchers):
                raise self._failure("exited early")
            if time.monotonic() > deadline:
                raise self._failure(f"did not answer within {REPLY_DEADLINE_SECONDS} s")
        return readable[0]

    def _failure(self, what: str) -> EntrantError:
        output = self._log.read_text(errors="replace")[-4000:].strip() or "(none)"
        return EntrantError(f"{self._entrant.title} {what}. Its last output:\n{output}")


@contextmanager
def running(entrant: Entrant, ranks: int) -> Iterator[Job]:
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="roundel-benchmark-"))
        job = Job(entrant, Path(scratch))
        cleanup.callback(job.stop)
        job.start(ranks)
        yield job
