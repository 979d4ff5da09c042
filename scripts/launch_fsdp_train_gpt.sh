#!/usr/bin/env bash
# Trains GPT-2, sharded. Arguments go to `mlxcluster train`, and win.
PATH=$PATH:$(dirname "$0")/../.venv/bin
exec mlxcluster train --algo fsdp --model gpt2-tiny "$@"
