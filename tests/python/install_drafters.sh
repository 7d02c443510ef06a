#!/usr/bin/env bash
# Installs the packages that makers_drafters.py runs: install_drafters.sh PYTHON FOLDER
# Most of their dependencies serve training and benchmarks, so only those that the models import come along.
set -euo pipefail
python=$1 folder=$2
[[ ! -d $folder ]] || exit 0
rm -rf "$folder.partial"
"$python" -m pip install --quiet --disable-pip-version-check --no-compile --target "$folder.partial" --no-deps \
  --ignore-requires-python dflash==0.1.0 speculators==0.9.0 loguru pydantic-settings python-dotenv
mv "$folder.partial" "$folder"
