#!/bin/sh
# Build the wheel, install it in a fresh environment, and use it from an empty folder.
#
#   packaging/check-wheel.sh PYTHON
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bin=$scratch/venv/bin

"$1" -m pip wheel --quiet --no-deps --wheel-dir "$scratch/dist" "$root"
"$1" -m venv "$scratch/venv"
# Compiling all of torch's modules ahead of time would take most of this check's time.
"$root/packaging/install.sh" "$bin/python" auto --quiet --no-compile "$scratch"/dist/*.whl

mkdir -p "$scratch/empty" "$scratch/mine/experiment"
cat >"$scratch/mine/experiment/mine.yaml" <<'YAML'
defaults:
  - override /model: dlrm
  - _self_
data: {rows: 5000}
trainer: {max_steps: 3}
YAML
cd "$scratch/empty"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export RECSYS_CACHE_DIR="$scratch/cache"

package=$("$bin/python" -c 'import recsys; print(recsys.__path__[0])')
test -f "$package/py.typed"
test -f "$package/packaging/fbgemm-cpu/pyproject.toml"
"$bin/torchrun" --standalone --nproc-per-node 2 -m recsys train \
    --config-dir "$scratch/mine" experiment=mine device=cpu run_dir=run
test -f run/report.html
"$bin/recsys" evaluate run --device cpu
echo "The wheel works."
