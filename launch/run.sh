#!/usr/bin/env bash
# Run rfs_dist on every device of this machine: launch/run.sh --subsets all
# ACCELERATE_CONFIG=launch/cpu_ranks.yaml chooses another Accelerate config.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
if [[ ${1:-} == lm-eval ]]; then use_environment lm-eval; else use_environment; fi
exec python "$root/launch/start.py" "$@"
