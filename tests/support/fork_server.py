"""Run `python -m MODULE` in a fork of a process with its imports done, to save seconds per start.

Hugging Face libraries read the environment on import. A command that changes their variables is
therefore forked from a second server, which has imported none of them.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from multiprocessing import forkserver
from unittest.mock import patch

# Python, torch and Triton read environment variables with these prefixes before the fork.
STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "OMP_", "TRITON_", "CUDA_")
HUB_VARIABLE_PREFIXES = ("HF_", "HOME", "XDG_", "DATASETS_", "TRANSFORMERS_", "ACCELERATE_")


def _get_hub_variables(environment):
    return {
        key: value for key, value in environment.items() if key.startswith(HUB_VARIABLE_PREFIXES)
    }


def _build_server(*modules):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(list(modules))
    return server


def record_default_environment():
    """Call this before each test. Imports and earlier tests set variables that do not matter."""
    _default_hub_variables.clear()
    _default_hub_variables.update(_get_hub_variables(os.environ))


_default_hub_variables = _get_hub_variables(os.environ)
_torch_server = _build_server("torch", "torch._dynamo", "pandas", "pydantic", "scipy.special")
_package_server = _build_server("tests.support.preload")


def can_serve(command, variables):
    is_module = command[:2] == [sys.executable, "-m"]
    return is_module and not any(name.startswith(STARTUP_VARIABLE_PREFIXES) for name in variables)


class ForkedProcess:
    """Implement the subset of `Popen` that tests use. `stdout` and `stderr` must be named files."""

    def __init__(self, command, env, cwd, stdout, stderr):
        args = command[2:], env, cwd or os.getcwd(), [stdout.name, stderr.name]
        is_default = _get_hub_variables(env) == _default_hub_variables
        is_release = command[2] == "tests.support.release_command"  # it imports another rfs_dist
        server = _package_server if is_default and not is_release else _torch_server
        self._child = multiprocessing.get_context("forkserver").Process(
            None, _run_module, args=args
        )
        with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            self._child.start()
        self.args, self.pid = command, self._child.pid

    def poll(self):
        return self._child.exitcode

    def wait(self, timeout=None):
        self._child.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)


def _run_module(arguments, environment, directory, log_paths):
    for descriptor, path in enumerate(log_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.argv = arguments
    if cli := sys.modules.get("rfs_dist.cli"):
        cli.IMPORT_TIME = time.perf_counter()
    try:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing exits without running atexit handlers.
