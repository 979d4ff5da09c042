#!/usr/bin/env bash
# Sets everything up and runs GRPO. Arguments go to `mlxcluster train`.
exec "$(dirname "$0")/setup.sh" mlxcluster train --algo grpo "$@"
