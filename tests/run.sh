#!/usr/bin/env bash
# Sets up a Debian or Ubuntu machine, builds everything into build/, and runs the C++ and Python tests.
# Cases that need a GPU are reported as skipped where there is none.
# `tests/run.sh python` builds and runs only the Python tests.
# `tests/run.sh replicas` runs those of the replicas instead, which need Dynamo and a network namespace.
set -euo pipefail
cd "$(dirname "$0")/.."
source samples/setup.sh

[[ $* == "" || $* == python || $* == replicas ]] || fail "Usage: tests/run.sh [python | replicas]"

install_system_packages libgmock-dev librapidcheck-dev
make_venv
find_cuda
install_python_packages requires dependencies || fail "pip could not install them. The first run needs a network."

# PyTorch is the tests' oracle. It is several gigabytes, so it arrives while the compiler works.
install_oracles() {
  install_python_packages dependencies server test
  tests/python/install_quantizers.sh .venv/bin/python build/quantizers
  tests/python/install_drafters.sh .venv/bin/python build/drafters
}
install_oracles &
oracle=$!
trap 'pkill -P $oracle 2>/dev/null || true' EXIT

say "Building into build/"
configure -DEVERKERNEL_TESTS=ON -DEVERKERNEL_PYTHON=ON
if (($# == 0)); then
  build
else
  build --target runtime/bindings/all samples/all test_kernels_sampling
  export EVERKERNEL_TESTS=$PWD/build/tests/test_kernels_sampling
fi
wait $oracle || fail "pip could not install the tests' packages. The first run needs a network."
trap - EXIT
install_everkernel

if [[ $* == replicas ]]; then
  install_system_packages iproute2
  say "Running the tests of the replicas"
  exec tests/replicas/run.sh
fi

status=0
if (($# == 0)); then
  say "Running the C++ tests"
  GTEST_BRIEF=1 ctest --test-dir build --verbose --no-tests=error || status=1
fi
say "Running the Python tests"
.venv/bin/python -m pytest --quiet || status=1
exit $status
