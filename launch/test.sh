#!/usr/bin/env bash
# Run the tests. Arguments go to pytest. docs/development.md lists the optional inputs.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
use_environment test
cd "$root"
exec python -m pytest --numprocesses 2 --dist worksteal "$@"
