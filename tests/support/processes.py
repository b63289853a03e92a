"""Start subprocesses: a single command, a launcher, or ranks that a test can signal."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rfs_dist.storage.journal import list_journal_files, read_journal_lines
from tests.support import fork_server
from tests.support.inputs import EXHAUSTIVE

ROOT = Path(__file__).parents[2]
MODULE_COMMAND = (sys.executable, "-m", "rfs_dist")
FAULTY_RANK_COMMAND = (sys.executable, "-m", "tests.support.faulty_rank")
NO_BACKOFF_COMMAND = (sys.executable, "-m", "tests.support.no_backoff")
ACCELERATE_COMMAND = (sys.executable, "-m", "accelerate.commands.launch")
LAUNCHER_COMMAND = (sys.executable, ROOT / "launch" / "start.py")
# Root, as in a container, bypasses file permissions unless its capabilities are dropped.
UNPRIVILEGED_PREFIX = () if os.getuid() else ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
TIMEOUT_SECONDS = 180


def build_python_path(first_directory=ROOT):
    return os.pathsep.join(filter(None, [str(first_directory), os.environ.get("PYTHONPATH")]))


class Process:
    def __init__(self, *command, env=None, cwd=None):
        self.logs = [tempfile.NamedTemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        environment = {**os.environ, "PYTHONPATH": build_python_path(), **(env or {})}
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        (out, err), argv = self.logs, list(map(str, command))
        use_fork_server = not EXHAUSTIVE and fork_server.can_serve(argv, env or {})
        start_process = fork_server.ForkedProcess if use_fork_server else subprocess.Popen
        self._child = start_process(argv, env=environment, cwd=cwd, stdout=out, stderr=err)
        self.pid, self.poll = self._child.pid, self._child.poll

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def wait_for_exit(self, status=0, timeout=TIMEOUT_SECONDS):
        """Wait up to `timeout` seconds, then assert the exit code unless `status` is None."""
        try:
            self._child.wait(timeout)
        finally:
            self.kill_tree()
            for log in self.logs:
                log.seek(0)
            self.out, self.err = (log.read() for log in self.logs)
        self.returncode = self.poll()
        assert status is None or self.returncode == status, self.err
        return self

    def kill_tree(self):
        if self.poll() is None:
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.pid)
                for process in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            self._child.wait()

    def get_error_line(self):
        """Return the only `error:` line of stderr, and assert that there is no traceback."""
        assert "Traceback" not in self.err, self.err
        [line] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return line


def run_cli(*arguments, status=0, env=None):
    return Process(*MODULE_COMMAND, *arguments, env=env).wait_for_exit(status)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def start_ranks(
    world_size, *arguments, command=FAULTY_RANK_COMMAND, env=None, as_separate_nodes=False
):
    """Start `world_size` ranks without a launcher, so that each must detect failures itself."""
    shared_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": world_size,
    }
    shared_environment |= {
        "LOCAL_WORLD_SIZE": 1 if as_separate_nodes else world_size,
        **(env or {}),
    }
    processes = [
        Process(
            *command,
            *arguments,
            env={
                **shared_environment,
                "RANK": rank,
                "LOCAL_RANK": 0 if as_separate_nodes else rank,
            },
        )
        for rank in range(world_size)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill_tree()


def snapshot_directory(directory):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def count_journaled_examples(directory):
    lines = (
        line
        for path in list_journal_files(Path(directory, "journal"))
        for line in read_journal_lines(path)
    )
    return len({item.position for line in lines for item in line.batch})


def wait_until(condition, seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
