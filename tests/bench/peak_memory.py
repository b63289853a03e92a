"""Run a command, then print its peak resident and peak private bytes on the last line."""

import resource
import subprocess
import sys
import time
from contextlib import suppress

import psutil

if __name__ == "__main__":
    process, private_bytes = subprocess.Popen(sys.argv[1:]), 0
    child = psutil.Process(process.pid)
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = child.memory_info()  # mapped files count as shared
            private_bytes = max(private_bytes, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.05)  # a shorter interval would take CPU time from the command
    max_rss = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"\n{max_rss * (1 if sys.platform == 'darwin' else 1024)} {private_bytes}")
    sys.exit(process.returncode)
