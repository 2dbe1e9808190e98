#!/usr/bin/env bash
# Installs this checkout, its simulators and their own Python into a virtual environment.
#   install.sh VENV [REQUIREMENT ...]
set -euo pipefail
[[ $# -gt 0 ]] || { echo "usage: install.sh VENV [REQUIREMENT ...]" >&2; exit 2; }
venv=$(realpath -m "$1")
shift
cd "$(dirname "$0")/.."

# Ray refuses a node whose Python differs from the head's, even in the last number.
python=${RLPLATFORM_PYTHON:-3.11.13}

# MuJoCo draws with EGL or OSMesa, PushT's OpenCV needs libGL and GLib, and compile=true and Triton
# need a compiler.
packages=(python3-venv g++ libegl1 libosmesa6 libgl1 libglib2.0-0)
if command -v apt-get >/dev/null && [[ -z ${SLURM_JOB_ID:-} ]] && sudo -n true 2>/dev/null; then
    # A machine that has just booted is often still updating itself, and holds apt's locks.
    apt=(sudo -n DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    for _ in {1..30}; do
        "${apt[@]}" update && break
        sleep 10
    done
    "${apt[@]}" install -y --no-install-recommends "${packages[@]}"
else
    echo "System packages are left as they are. Debian's names for those used: ${packages[*]}" >&2
fi

rm -f "$venv/installed"
uv=$(command -v uv) || {
    tools=${XDG_CACHE_HOME:-$HOME/.cache}/rlplatform-uv
    uv=$tools/bin/uv
    [[ -x $uv ]] || { python3 -m venv "$tools" && "$tools/bin/pip" install --quiet uv; }
}
[[ -x $venv/bin/python ]] || "$uv" venv --allow-existing --python "$python" "$venv"
# On Linux, the plain release of torch that constraints.txt names is its CUDA build.
"$uv" pip install --python "$venv/bin/python" --compile-bytecode -c constraints.txt \
    -e '.[mujoco,dmcontrol,pusht]' "$@"

if nvidia-smi -L >/dev/null 2>&1; then
    "$venv/bin/python" - <<'END'
import sys
from rlplatform.core.devices import cuda_problem

if problem := cuda_problem():
    sys.exit(f"This node's GPU cannot be used, because {problem}")
END
fi
touch "$venv/installed"
