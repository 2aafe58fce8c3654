# Sourced by the scripts. It sets $root to the checkout, and defines the ensure_ functions.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Environments are installed without bytecode, so each process would compile torch all over again.
unset PYTHONDONTWRITEBYTECODE
# Turns constraints.txt into those of an environment with the CUDA build of torch.
cuda_torch='s/^torch==.*/torch==2.14.1/'

# Makes .venv ready and sets $python. Under scripts/emulate-cuda it is the emulator's interpreter.
ensure_venv() {
  if [[ -n ${EMU_KERNELS:-} ]]; then
    python=$EMU_PYTHON
  else
    build_venv .venv '' install_packages -e '.[dev]'
  fi
}

# The same for .venv-cuda, which has the CUDA build of torch. EMU_PYTHON names one to use instead.
ensure_cuda_venv() {
  if [[ -n ${EMU_PYTHON:-} ]]; then
    python=$EMU_PYTHON
  else
    build_venv .venv-cuda "$cuda_torch" install_packages -e '.[examples]' hypothesis pytest pytest-xdist
  fi
}

# The same for .venv-demo, which has no test tools, and a CUDA build only where there is a GPU.
ensure_demo_venv() {
  if [[ -n ${EMU_KERNELS:-} ]]; then
    python=$EMU_PYTHON
  elif nvidia-smi --list-gpus >/dev/null 2>&1; then
    build_venv .venv-demo "$cuda_torch" install_demo CUDA
  else
    build_venv .venv-demo '' install_demo CPU
  fi
}

install_demo() {
  echo "Installing the $1 build of torch"
  # On Linux, pip's usual torch brings several GB of CUDA libraries. uv knows where PyTorch keeps
  # the CPU build, in case pip has not been told.
  if [[ $1 == CPU && $(uname) == Linux ]]; then
    local pinned
    pinned=$(grep '^torch==' constraints.txt)
    install_packages "$pinned+cpu" 2>/dev/null ||
      { install_packages uv && "$python" -m uv pip install --python "$python" --torch-backend cpu "$pinned"; } ||
      echo "Found no CPU build, so this takes the larger one, which runs on the CPU too"
  fi
  install_packages torch
  echo "Installing transformers and hyper_parallel"
  install_packages -e '.[hub]'
}

install_packages() {
  # Most of what is installed is never imported, so compiling it all would be a waste.
  "$python" -m pip install --quiet --no-compile -c "$venv/constraints.txt" "$@"
}

# build_venv FOLDER EDIT COMMAND...: EDIT is a sed script for constraints.txt, and COMMAND installs
# into the environment. PYTHON names the interpreter that builds it.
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
      echo "Building $venv, for this and later runs" >&2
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
    "$@" >&2
    echo "$stamp" >"$venv/stamp"
    rm -f "$venv/unfinished"
  ) 9>"$root/build/${name#.}.lock"
}
