"""Run the rfs_dist in DIRECTORY: python -m tests.support.release_command DIRECTORY ARGUMENT...

Unlike a command that sets PYTHONPATH, this one can start from the fork server.
"""

import os
import runpy
import sys

if __name__ == "__main__":
    directory = sys.argv.pop(1)
    sys.path.insert(0, directory)
    # The release's own subprocesses must import it too.
    os.environ["PYTHONPATH"] = os.pathsep.join([directory, os.environ["PYTHONPATH"]])
    runpy.run_module("rfs_dist", run_name="__main__", alter_sys=True)
