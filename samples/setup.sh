# shellcheck shell=bash
# The set-up that samples/run.sh, tests/run.sh and .ci/run share. They source it from the repository's root.
# It installs only what is missing: system packages with apt, and everything else into .venv.

say() { echo "==> $*" >&2; }

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Succeeds if the machine has what this Debian package provides, from wherever.
has() {
  case $1 in
    g++) command -v "${CXX:-c++}" ;;
    ninja-build) command -v ninja ;;
    python3-venv) python3 -c 'import ensurepip' ;;
    python3-dev) test -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ;;
    ca-certificates) test -s /etc/ssl/certs/ca-certificates.crt ;;
    iproute2) command -v ss ;;
    libcli11-dev) has_header CLI/CLI.hpp ;;
    libclang-rt-14-dev) test -f "$(clang++-14 -print-file-name="libclang_rt.tsan-$(uname -m).a")" ;;
    libfmt-dev) has_header fmt/format.h ;;
    libgmock-dev) has_header gmock/gmock.h ;;
    librapidcheck-dev) has_header rapidcheck.h ;;
    libxxhash-dev) has_header xxhash.h ;;
    nlohmann-json3-dev) has_header nlohmann/json.hpp ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

has_header() { printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${CXX:-c++}" -E -x c++ -; }

# Installs what the build needs, and the packages given.
install_system_packages() {
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Use-Pty=0)
  for package in g++ cmake ninja-build ca-certificates python3-venv python3-dev libcli11-dev libfmt-dev libxxhash-dev \
    nlohmann-json3-dev "$@"; do
    has "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  say "Installing with apt: ${missing[*]}"
  has apt-get || fail "This machine has no apt-get. Install its equivalents of those packages, and run this again."
  if ((EUID != 0)); then
    has sudo || fail "That takes root or sudo. Have those packages installed, and run this again."
    apt=(sudo "${apt[@]}")
  fi
  # One unreachable source fails the update, though the others may have all that is needed.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null ||
    fail "apt could not install ${missing[*]}. The first run needs a network; on Ubuntu, also the universe repository."
}

make_venv() {
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "python3 is older than 3.10."
  if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    say "Making .venv"
    python3 -m venv --clear --system-site-packages .venv
  fi
}

pip_install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

# Prints the entries of these lists in pyproject.toml, one to a line.
requirements() {
  .venv/bin/python -c 'import tomllib' 2>/dev/null || pip_install tomli >&2
  .venv/bin/python - "$@" <<'PYTHON'
import pathlib, sys
if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib
file = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
lists = file["build-system"] | file["project"] | file["project"]["optional-dependencies"]
print(*(entry for name in sys.argv[1:] for entry in lists[name]), sep="\n")
PYTHON
}

# Installs these lists of pyproject.toml, but for NVIDIA's wheels, which find_cuda sees to. Fails without a network.
install_python_packages() {
  local wanted
  mapfile -t wanted < <(requirements "$@" | grep -v '^cuda-toolkit')
  pip_install --no-index "${wanted[@]}" 2>/dev/null && return
  say "Installing into .venv, where missing: ${wanted[*]}"
  pip_install "${wanted[@]}"
}

# Prints the newest major version of CUDA that the driver runs, or 13 where there is no driver.
driver_cuda_version() {
  python3 - 2>/dev/null <<'PYTHON' || echo 13
import ctypes
version = ctypes.c_int()
assert ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0
print(version.value // 1000)
PYTHON
}

# install_wheels FOLDER REQUIREMENT, unless the folder is there. PyTorch would replace NVIDIA's wheels in .venv itself.
install_wheels() {
  [[ ! -d $1 ]] || return 0
  say "Installing into ${1#"$PWD"/}: $2"
  rm -rf "$1.partial"
  pip_install --no-warn-conflicts --target "$1.partial" "$2" ||
    fail "pip could not install them. The first run needs a network, or EVERKERNEL_CUDA_HOME set to a toolkit."
  mv "$1.partial" "$1"
}

# Exports EVERKERNEL_CUDA_HOME: the user's choice, a toolkit of 12.8 or later that suits the driver, or NVIDIA's wheels.
find_cuda() {
  [[ -z ${EVERKERNEL_CUDA_HOME:-} ]] || return 0
  local driver found home version list=requires
  driver=$(driver_cuda_version)
  ((driver >= 12)) || fail "The NVIDIA driver is for CUDA $driver. Update it to 525 or later."
  if found=$(cmake -P jit/find_cuda.cmake 2>&1); then
    read -r version home <<<"$found"
    if ((version >= 12080 && version / 1000 <= driver)); then
      export EVERKERNEL_CUDA_HOME=$home
      return
    fi
  fi

  home=$PWD/.venv/cuda$driver
  export EVERKERNEL_CUDA_HOME=$home/nvidia
  ((driver > 12)) || list=cuda12
  install_wheels "$home" "$(requirements $list | grep -m1 '^cuda-toolkit')"
}

# Prints the folder of a recent CCCL if the toolkit is a CUDA 12, whose own is older.
recent_cccl() {
  [[ -z ${EVERKERNEL_CCCL_DIR:-} ]] || return 0
  ! compgen -G "$EVERKERNEL_CUDA_HOME/include/cccl" >/dev/null || return 0
  ! compgen -G "$EVERKERNEL_CUDA_HOME/cu*/include/cccl" >/dev/null || return 0
  # Without a network the toolkit's own has to do, and CMake says what that lacks.
  (install_wheels "$PWD/.venv/cccl" 'nvidia-cuda-cccl==13.0.*') || return 0
  echo "$PWD/.venv/cccl/nvidia/cu13/include/cccl"
}

cores=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
build_folder=build

# Configures $build_folder with these options. Most of a file's compile time goes to headers, so it joins files.
configure() {
  CMAKE_GENERATOR=Ninja cmake -S . -B "$build_folder" --log-level=WARNING -DCMAKE_UNITY_BUILD=ON \
    -DEVERKERNEL_CUDA_HOME="$EVERKERNEL_CUDA_HOME" -DEVERKERNEL_CCCL_DIR="$(recent_cccl)" -DEVERKERNEL_SAMPLES=ON \
    -DPython_EXECUTABLE="$PWD/.venv/bin/python" "$@"
}

build() { cmake --build "$build_folder" --parallel "$cores" "$@"; }

# Installs the package into .venv: its Python files with pip, and its extension from build/, where that is compiled.
install_everkernel() {
  SKBUILD_WHEEL_CMAKE=false pip_install --no-index --no-deps --no-build-isolation --force-reinstall .
  cmake --install build --component python >/dev/null \
    --prefix "$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
}
