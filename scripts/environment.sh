# Sourced by the scripts. It sets $root to the checkout, and defines ensure_venv.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# What .venv was installed from. The path counts, because the package is installed editable.
venv_stamp() {
  echo "$root" | cat - "$root/pyproject.toml" "$root/constraints.txt" | cksum
}

# Makes .venv ready and sets $python. PYTHON names the interpreter that builds it.
ensure_venv() {
  local venv=$root/.venv
  python=$venv/bin/python
  mkdir -p "$root/build"
  (
    if command -v flock >/dev/null; then flock 9; fi
    if [[ -e $venv/unfinished ]] || ! "$python" -c '' 2>/dev/null; then
      echo "Building $venv, which takes a few minutes" >&2
      rm -rf "$venv"
      mkdir "$venv"
      touch "$venv/unfinished"
      "${PYTHON:-python3}" -m venv "$venv"
    elif [[ -f $venv/stamp && $(<"$venv/stamp") == "$(venv_stamp)" ]]; then
      exit 0
    else
      echo "Bringing $venv up to date" >&2
    fi
    cd "$root"
    "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >&2
    "$python" -m pip install --quiet -c constraints.txt -e '.[dev]' >&2
    venv_stamp >"$venv/stamp"
    rm -f "$venv/unfinished"
  ) 9>"$root/build/venv.lock"
}
