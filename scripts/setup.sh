#!/usr/bin/env bash
# Installs this checkout into a virtual environment, with every backend that the machine can run.
# Then it runs its arguments there, if it has any. It installs again when pyproject.toml changes.
#   EXTRAS  further extras, such as `test`
#   VENV    where (default: .venv in the checkout)
#   PYTHON  the interpreter to build it from (default: the first that suits)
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

is_apple_silicon() { # Under Rosetta, `uname -m` would say x86_64.
  [ "$(sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ]
}

# MLX needs 3.11, and on a Mac a Python that does not run under Rosetta.
suits_mlx() {
  "$1" -c 'import platform, sys; sys.exit(sys.version_info < (3, 11) or platform.machine() != "arm64")'
}

find_python() {
  local candidate candidates=(python3 python3.14 python3.13 python3.12 python3.11 python3.10 python py)
  [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
  for candidate in "${candidates[@]}"; do
    "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || continue
    if [ -n "${PYTHON:-}" ] || ! is_apple_silicon || suits_mlx "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

# transformers takes none before 2.6, of which 2.6.0a0 is one.
has_usable_torch() {
  "$1" - 2>/dev/null <<'END'
import importlib.metadata, re, sys
version = importlib.metadata.version("torch")
sys.exit(bool(re.match(r"1\.|2\.[0-5]\.|2\.6\.0(a|b|rc|\.dev)", version)))
END
}

refuse() {
  echo "$*" >&2
  exit 2
}

fetch_python() {
  local bootstrap wanted=3.12
  if is_apple_silicon; then wanted=cpython-3.12-macos-aarch64-none; fi
  echo "No Python here suits (a new Mac has 3.9), so uv will fetch one."
  bootstrap=$(mktemp -d)
  python3 -m venv "$bootstrap" || refuse "Install Python 3.12 from python.org, and run this again."
  "$bootstrap/bin/pip" install -q uv
  "$bootstrap/bin/uv" venv -q --seed --python "$wanted" "$VENV"
  rm -rf "$bootstrap"
}

create_venv() {
  local python
  if [ -n "$(ls -A "$VENV" 2>/dev/null)" ]; then
    refuse "$VENV holds files, and is not a virtual environment. Set VENV to a new folder."
  elif ! python=$(find_python); then
    [ -z "${PYTHON:-}" ] || refuse "PYTHON is $PYTHON, which is no Python of 3.10 or later."
    fetch_python
  elif has_usable_torch "$python"; then # A vendor's build, as on a Jetson, is used as it is.
    "$python" -m venv --system-site-packages "$VENV"
  elif [[ $(uname -r) = *tegra* ]]; then
    refuse "This Jetson has no torch 2.6 or later, and PyPI's may not use its GPU. Install a CUDA" \
      "build for your JetPack, or for the CPU alone \`pip install -U torch\`. Then run this again."
  else
    has_module "$python" ensurepip || apt_install python3-venv
    "$python" -m venv "$VENV"
  fi
}

pip_install() {
  python -m pip install --quiet --disable-pip-version-check "$@"
}

# PyPI's torch brings gigabytes of CUDA libraries on Linux, and none on Windows.
install_torch() {
  local gpu=none
  if nvidia-smi >/dev/null 2>&1; then gpu=nvidia; fi
  case $(uname)-$gpu in
  Linux-none)
    pip_install 'torch==2.13.0+cpu' 2>/dev/null ||
      pip_install torch --index-url https://download.pytorch.org/whl/cpu ||
      echo "No CPU build of torch was reachable, so the default build will be installed."
    ;;
  *_NT-*-nvidia) # uv picks the build that suits the driver.
    pip_install uv
    python -m uv pip install --quiet --torch-backend auto torch
    ;;
  esac
}

install_if_needed() {
  local stamp extra extras=torch${EXTRAS:+,$EXTRAS} missing=''
  stamp="$root $(cksum <"$root/pyproject.toml")"
  for extra in ${extras//,/ }; do
    [ "$(cat "$VENV/.has-$extra" 2>/dev/null)" = "$stamp" ] || missing=$extra
  done
  [ -n "$missing" ] || return 0

  echo "Installing into $VENV. The first time takes a few minutes."
  has_module python torch || install_torch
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
if is_apple_silicon && ! has_module python mlx; then
  echo "Only torch ranks will run. MLX needs macOS 14, and an arm64 Python of 3.11 or later."
fi
if [ "$(uname)" = Linux ] && has_module python mlx &&
  ! python -c 'import ctypes; ctypes.CDLL("libopenblas.so.0")' 2>/dev/null; then
  apt_install libopenblas0-pthread || echo "Without OpenBLAS, MLX ranks will be slow."
fi
echo "To use mlxcluster in a shell: source $bin/activate"

[ $# = 0 ] || exec "$@"
