#!/usr/bin/env bash
# Serves a model over the fleet: --algorithm mp splits its layers, and dp keeps a copy on each rank.
# The other arguments go to `mlxcluster serve`.
PATH=$PATH:$(dirname "$0")/../../.venv/bin
arguments=()
for argument; do
  case $argument in
  -a | --algorithm) arguments+=(--parallel) ;;
  --algorithm=*) arguments+=("--parallel=${argument#*=}") ;;
  *) arguments+=("$argument") ;;
  esac
done
exec mlxcluster serve "${arguments[@]}"
