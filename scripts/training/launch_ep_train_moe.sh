#!/usr/bin/env bash
# Trains a mixture whose experts are sharded. Arguments go to `mlxcluster train`, and win.
PATH=$PATH:$(dirname "$0")/../../.venv/bin
exec mlxcluster train --algo ep --model moe-tiny "$@"
