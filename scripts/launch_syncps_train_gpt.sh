#!/usr/bin/env bash
# Trains GPT-2 through a parameter server. Arguments go to `mlxcluster train`, and win.
PATH=$PATH:$(dirname "$0")/../.venv/bin
exec mlxcluster train --algo syncps --model gpt2-tiny "$@"
