#!/usr/bin/env bash
# Runs the tests of this folder, in a network namespace that has only loopback: run.sh [PYTEST OPTION...]
# `tests/run.sh replicas` sets up .venv and then calls it.
set -euo pipefail
cd "$(dirname "$0")/../.."
source samples/setup.sh

tests/replicas/install.sh

# It is only unpacked, since installing the package would start a service.
if [[ ! -d build/etcd ]]; then
  say "Unpacking Debian's etcd into build/etcd"
  download=$(mktemp -d)
  trap 'rm -rf "$download"' EXIT
  apt=(apt-get -qq -o Dir::State::Lists="$download" -o Dir::Cache="$download" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update || true
  (cd "$download" && "${apt[@]}" download etcd-server) || fail "apt could not fetch etcd-server. That needs a network."
  dpkg -x "$download"/etcd-server*.deb "$download/etcd"
  mv "$download/etcd" build/etcd
fi

namespace=(unshare --net)
((EUID == 0)) || namespace+=(--map-root-user)
"${namespace[@]}" true || fail "These tests need a network namespace, and this system lets none be made."
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # Dynamo brings plugins for its own tests.
PATH=$PWD/build/etcd/usr/bin:$PATH:/usr/sbin PYTHONPATH=$PWD/build/dynamo:$PWD/tests/python${PYTHONPATH:+:$PYTHONPATH} \
  "${namespace[@]}" sh -c 'ip link set lo up && exec "$@"' - .venv/bin/python -m pytest --quiet tests/replicas "$@"
