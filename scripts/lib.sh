# shellcheck shell=bash
# What the scripts share: where things are, and installing what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.deps/venv

say() { printf '%s\n' "$*" >&2; }

fail() {
  say "error: $*"
  exit 1
}

# Installs those of the Debian packages that are missing. Only that needs root.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "those could not be installed; they are in Debian from 12 on, and Ubuntu from 24.04"
}

# Makes the virtual environment, from the system's Python so that every user can run it.
need_venv() {
  [[ -x $venv/bin/pip ]] && return
  need_packages python3 python3-venv ca-certificates
  "$(PATH=/usr/bin:$PATH command -v python3)" -m venv "$venv"
}

pip_install() {
  need_venv
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# Installs a requirements file, unless it has not changed since it was last installed.
need_requirements() {
  local stamp
  stamp=$venv/$(basename "$1").installed
  cmp -s "$1" "$stamp" && return
  pip_install --requirement "$1"
  cp "$1" "$stamp"
}

need_test_tools() {
  local packages
  mapfile -t packages < <(grep -v '^#' "$root/tests/packages.txt")
  need_packages "${packages[@]}"
  need_requirements "$root/tests/requirements.txt"
}

# Installs the Python package in place, and again whenever what it is built from has changed.
need_python_package() {
  local stamp=$venv/gpuadmit.installed package=$root/client/python sums
  sums=$(cksum "$package"/{pyproject.toml,hatch_build.py} "$root"/proto/gpuadmit/v1/*.proto)
  [[ -f $package/src/gpuadmit/api.binpb && -f $stamp && $(<"$stamp") == "$sums" ]] && return
  pip_install --editable "$package"
  printf '%s\n' "$sums" >"$stamp"
}
