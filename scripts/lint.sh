#!/usr/bin/env bash
# Sets everything up and checks style, types and the direction of imports.
cd "$(dirname "$0")/.." || exit
EXTRAS=lint exec scripts/setup.sh bash -ec 'ruff check; ruff format --check; mypy; lint-imports'
