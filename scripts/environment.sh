# Sourced by the scripts. It sets $root to the checkout, and defines ensure_venv and ensure_cuda_venv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Environments are installed without bytecode, so each process would compile torch all over again.
unset PYTHONDONTWRITEBYTECODE

# Makes .venv ready and sets $python. Under scripts/emulate-cuda it is the emulator's interpreter.
ensure_venv() {
  if [[ -n ${EMU_KERNELS:-} ]]; then
    python=$EMU_PYTHON
  else
    build_venv .venv '' -e '.[dev]'
  fi
}

# The same for .venv-cuda, which has the CUDA build of torch. EMU_PYTHON names one to use instead.
ensure_cuda_venv() {
  if [[ -n ${EMU_PYTHON:-} ]]; then
    python=$EMU_PYTHON
  else
    build_venv .venv-cuda 's/^torch==.*/torch==2.14.1/' -e '.[examples]' hypothesis pytest pytest-xdist
  fi
}

# build_venv FOLDER EDIT REQUIREMENTS...: EDIT is a sed script for constraints.txt.
# PYTHON names the interpreter that builds it.
build_venv() {
  local name=$1 venv=$root/$1 edit=$2 stamp
  shift 2
  python=$venv/bin/python
  # What it was installed from. The path counts, because the package is installed editable.
  stamp=$(echo "$root $edit $*" | cat - "$root/pyproject.toml" "$root/constraints.txt" | cksum)
  mkdir -p "$root/build"
  (
    if command -v flock >/dev/null; then flock 9; fi
    if [[ -e $venv/unfinished ]] || ! "$python" -c '' 2>/dev/null; then
      echo "Building $venv, which takes a few minutes" >&2
      rm -rf "$venv"
      mkdir "$venv"
      touch "$venv/unfinished"
      "${PYTHON:-python3}" -m venv "$venv"
    elif [[ -f $venv/stamp && $(<"$venv/stamp") == "$stamp" ]]; then
      exit 0
    else
      echo "Bringing $venv up to date" >&2
    fi
    cd "$root"
    "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >&2
    sed "$edit" constraints.txt >"$venv/constraints.txt"
    # Most of what is installed is never imported, so compiling it all would be a waste.
    "$python" -m pip install --quiet --no-compile -c "$venv/constraints.txt" "$@" >&2
    echo "$stamp" >"$venv/stamp"
    rm -f "$venv/unfinished"
  ) 9>"$root/build/${name#.}.lock"
}
