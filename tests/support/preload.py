"""Import what most commands need, for the fork server."""

import gc
from importlib import import_module

from rfs_dist.cli import prepare_process

MODULES = (
    "accelerate.commands.launch",
    "rfs_dist.evaluation.evaluator",
    "rfs_dist.models.book",
    "rfs_dist.models.pretrained",
    "rfs_dist.reporting.report",
    "rfs_dist.reporting.terminal",
)

prepare_process()
for name in MODULES:
    import_module(name)
gc.freeze()  # otherwise each fork's collections would copy every page of the server
