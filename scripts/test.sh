#!/usr/bin/env bash
# Sets everything up and runs the tests. Arguments go to pytest.
cd "$(dirname "$0")/.." || exit
EXTRAS="test" exec scripts/setup.sh python -m pytest -n 2 --dist worksteal "$@"
