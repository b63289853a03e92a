"""Run the command line without the hub client's backoff, which lasts about 30 seconds."""

import time

from rfs_dist.cli import main

if __name__ == "__main__":
    time.sleep = lambda _: None
    main()
