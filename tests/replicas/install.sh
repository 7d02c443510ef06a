#!/usr/bin/env bash
# Installs Dynamo into build/dynamo, as docs/replicas.md does into an environment. It needs .venv, and leaves it alone.
set -euo pipefail
cd "$(dirname "$0")/../.."
source samples/setup.sh

folder=build/dynamo
[[ ! -d $folder ]] || exit 0
say "Installing Dynamo into $folder"
rm -rf "$folder".{partial,python}
mapfile -t extra < <(requirements replicas)
pip_install --only-binary :all: --no-warn-conflicts --target "$folder.partial" "${extra[@]}"
# Both wheels fill the package `dynamo`, and pip does not add to a package in its target.
pip_install --only-binary :all: --no-deps --target "$folder.python" "${extra[0]/-runtime/}"
cp -a "$folder.python/." "$folder.partial"
rm -r "$folder.python"
mv "$folder.partial" "$folder"
