#!/bin/sh
# Install the server in a fresh environment with no torch, and compare its answers with those of
# the full install.
#
#   packaging/check-serving.sh PYTHON
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m venv "$scratch/venv"
env -u PYTHONPATH "$scratch/venv/bin/python" -m pip install --quiet --no-compile \
    --disable-pip-version-check "$root/packaging/serving"
env -u PYTHONPATH "$scratch/venv/bin/python" -m pip check

cd "$root"
RECSYS_SERVING_BIN=$scratch/venv/bin "$python" -m pytest --quiet tests/serving/test_serving_install.py
