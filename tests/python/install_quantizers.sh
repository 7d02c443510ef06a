#!/usr/bin/env bash
# Installs the packages that quantizers.py packs tensors with: install_quantizers.sh PYTHON FOLDER
# Their declared dependencies are large and contradict each other, so only those that the packers import come along.
set -euo pipefail
python=$1 folder=$2
[[ ! -d $folder ]] || exit 0
rm -rf "$folder.partial"
install() { "$python" -m pip install --quiet --disable-pip-version-check --no-compile --target "$folder.partial" "$@"; }

install --no-warn-conflicts device-smi logbar loguru omegaconf psutil pydantic pypcre requests threadpoolctl
install --no-deps accelerate
# Not each has a build for every Python. The tests of one that is missing are reported as skipped.
for maker in autoawq==0.2.7.post3 auto-gptq==0.7.1 compressed-tensors==0.21.0 gptqmodel==7.7.0 nvidia-modelopt==0.47.0; do
  install --no-deps --only-binary auto-gptq "$maker" 2>/dev/null || echo "$maker cannot be installed here."
done
mv "$folder.partial" "$folder"
