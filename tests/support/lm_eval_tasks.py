"""Run the CLI without indexing lm-eval's thousands of default task files."""

from functools import partialmethod

from lm_eval.tasks import TaskManager

from rfs_dist.cli import main

TaskManager.__init__ = partialmethod(TaskManager.__init__, include_defaults=False)
main()
