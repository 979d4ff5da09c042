#!/usr/bin/env bash
# Installs this checkout into a virtual environment, with every backend that the machine can run.
# Then it runs its arguments there, if it has any. It installs again when pyproject.toml changes.
#   EXTRAS  further extras, such as `test`
#   VENV    where (default: .venv in the checkout)
#   PYTHON  the interpreter to build it from (default: the first that is new enough)
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
VENV=${VENV:-$root/.venv}

apt_install() {
  command -v apt-get >/dev/null || return 1
  local as_root=env
  [ "$(id -u)" = 0 ] || as_root=sudo
  echo "Installing $1 with apt."
  $as_root apt-get update -qq && $as_root apt-get install -y -qq "$1" >/dev/null
}

has_module() {
  "$1" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$2'))"
}

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.10 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

create_venv() {
  local python bootstrap
  if [ -n "$(ls -A "$VENV" 2>/dev/null)" ]; then
    echo "$VENV holds files, and is not a virtual environment. Set VENV to a new folder." >&2
    exit 2
  fi
  if ! python=$(find_python); then
    echo "There is no Python 3.10 or later (a new Mac has 3.9), so uv will fetch one."
    bootstrap=$(mktemp -d)
    python3 -m venv "$bootstrap"
    "$bootstrap/bin/pip" install -q uv
    "$bootstrap/bin/uv" venv -q --seed --python 3.12 "$VENV"
    rm -rf "$bootstrap"
  elif has_module "$python" torch; then # A vendor's build, as on a Jetson, is used as it is.
    "$python" -m venv --system-site-packages "$VENV"
  else
    has_module "$python" ensurepip || apt_install python3-venv
    "$python" -m venv "$VENV"
  fi
}

pip_install() {
  python -m pip install --quiet --disable-pip-version-check "$@"
}

# On Linux, plain `torch` brings several gigabytes of CUDA libraries.
install_cpu_torch() {
  pip_install 'torch==2.13.0+cpu' 2>/dev/null ||
    pip_install torch --index-url https://download.pytorch.org/whl/cpu ||
    echo "No CPU build of torch was reachable, so the default build will be installed."
}

install_if_needed() {
  local stamp extra extras=torch${EXTRAS:+,$EXTRAS} missing=''
  stamp="$root $(cksum <"$root/pyproject.toml")"
  for extra in ${extras//,/ }; do
    [ "$(cat "$VENV/.has-$extra" 2>/dev/null)" = "$stamp" ] || missing=$extra
  done
  [ -n "$missing" ] || return 0

  echo "Installing into $VENV. The first time takes a few minutes."
  if [ "$(uname)" = Linux ] && ! has_module python torch && ! nvidia-smi >/dev/null 2>&1; then
    install_cpu_torch
  fi
  if (cd "$root" && pip_install --editable ".[mlx,$extras]"); then
    for extra in ${extras//,/ }; do
      echo "$stamp" >"$VENV/.has-$extra"
    done
  else
    (cd "$root" && pip_install --editable ".[$extras]")
    echo "MLX does not install on this machine, so only torch ranks will run."
  fi
}

[ -f "$VENV/pyvenv.cfg" ] || create_venv
bin=$VENV/bin
[ -d "$bin" ] || bin=$VENV/Scripts
PATH=$(cd "$bin" && pwd):$PATH

install_if_needed
if [ "$(uname)" = Linux ] && has_module python mlx &&
  ! python -c 'import ctypes; ctypes.CDLL("libopenblas.so.0")' 2>/dev/null; then
  apt_install libopenblas0-pthread || echo "Without OpenBLAS, MLX ranks will be slow."
fi
echo "To use mlxcluster in a shell: source $bin/activate"

[ $# = 0 ] || exec "$@"
