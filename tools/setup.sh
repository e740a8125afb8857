# shellcheck shell=bash
# What tools/quickstart, tools/test and .ci/run share: installing what is missing, building and
# testing. Sourcing it moves to the root of the checkout.

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit
MLC_BUILD=$(realpath -m "${MLC_BUILD:-build}")
MLC_VENV=$(realpath -m "${MLC_VENV:-.venv}")
export MLC_BUILD MLC_VENV

# What the tests need from Debian, beyond what building and training do.
# shellcheck disable=SC2034
TEST_PACKAGES=(g++ iproute2 libcmocka-dev python3 python3-venv dpkg-dev file groff-base less vim zsh
  chromium fonts-liberation)

announce() {
  printf '\n== %s (at %d:%02d)\n' "$1" $((SECONDS / 60)) $((SECONDS % 60))
}

# Installs the Debian packages that building and training need, and those named.
install_packages() {
  local wanted=(gcc libc6-dev cmake ninja-build flex bison libjansson-dev
    libopenmpi-dev openmpi-bin librhash-dev zlib1g-dev "$@")
  if ! command -v apt-get >/dev/null; then
    echo "This system has no apt-get. Going on, in the hope that it has: ${wanted[*]}"
    return
  fi
  local package missing=() as_root=()
  for package in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  announce "Installing ${missing[*]}"
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "error: there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
      exit 1
    fi
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

# Installs a requirements file into the virtual environment, unless it holds just that already.
install_requirements() {
  local stamp
  stamp=$MLC_VENV/installed-$(sha256sum <"$1" | cut -c -16)
  [[ ! -e $stamp ]] || return 0
  announce "Installing $1 into $MLC_VENV"
  "$MLC_VENV/bin/python" -m pip install --quiet --no-compile --requirement "$1"
  touch "$stamp"
}

# Makes and enters the virtual environment, with NVIDIA's packages if no toolkit has their files.
enter_venv() {
  [[ -x $MLC_VENV/bin/pip ]] || python3 -m venv "$MLC_VENV"
  export VIRTUAL_ENV=$MLC_VENV PATH=$MLC_VENV/bin:$PATH
  # Only the modules that are imported get compiled, and each of them once.
  export PYTHONPYCACHEPREFIX=$MLC_VENV/bytecode
  unset PYTHONDONTWRITEBYTECODE
  install_requirements tests/requirements.txt
  tests/standins/find-cuda &>/dev/null || install_requirements tests/standins/requirements.txt
}

# Prepares the build folder $1. The other arguments go to CMake.
configure() {
  local folder=$1 generator=()
  shift
  [[ -e $folder/CMakeCache.txt ]] || generator=(-G Ninja)
  cmake -S . -B "$folder" "${generator[@]}" --log-level=WARNING "$@"
}

# Builds into the folder $1. The other arguments go to CMake.
build() {
  announce "Building in $1"
  configure "$@"
  cmake --build "$1" --parallel "$(nproc)"
}

# Runs the unit tests of the build in $1, then the end-to-end tests, which the other arguments pick.
run_tests() {
  local folder=$1
  shift
  announce "Unit tests"
  OMP_NUM_THREADS=1 ctest --test-dir "$folder" --parallel "$(nproc)" --output-on-failure \
    --no-tests=error --output-junit unit-tests.xml --test-output-size-passed 1000000
  announce "End-to-end tests"
  MLC_BUILD=$folder tests/offline pytest --numprocesses auto --maxprocesses 8 --durations 20 \
    --junitxml "$folder/e2e-tests.xml" "$@"
}
