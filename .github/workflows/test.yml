name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 0"

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/lint.sh

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.10" } # As on a Jetson: torch alone.
          - { os: macos-15, python: "3.12" } # Apple Silicon, with a virtual GPU: Metal but no MPS.
          - { os: windows-latest, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      PYTHON: python
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/test.sh

  # Every case of the long matrices, once a week. Hosts are network namespaces, which need root.
  all-faults:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo env PYTHON="$(command -v python)" ALL_FAULTS=1 scripts/test.sh

  # Metal's results against the CPU's. A virtual GPU's timings say little.
  report:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: scripts/setup.sh mlxcluster doctor --report --out report.md
      - if: always()
        run: cat report.md >>"$GITHUB_STEP_SUMMARY"
