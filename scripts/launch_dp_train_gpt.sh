#!/usr/bin/env bash
# Trains GPT-2 by all-reduce. Arguments go to `mlxcluster train`, and win.
PATH=$PATH:$(dirname "$0")/../.venv/bin
exec mlxcluster train --algo dp --model gpt2-tiny "$@"
