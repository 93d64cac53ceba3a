#!/bin/sh
# Run the sharded-against-unsharded suite and whole lives in fresh environments, one at a time.
#
#   packaging/check-versions.sh PYTHON SET...
#
# A set is a series of torch from recsys/versions.py, or `lowest`: the default torch, with the
# lowest version of every other dependency that pyproject.toml allows.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=$1
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bin=$scratch/venv/bin
cd "$root"

check() {
    rm -rf "$scratch/venv"
    "$python" -m venv "$scratch/venv" || return
    : >"$scratch/lowest.txt"
    if [ "$1" = lowest ]; then
        sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml |
            grep -Ev '^(torch|torchrec|fbgemm-gpu)==' >"$scratch/lowest.txt"
    else
        torch=$("$python" -c "import sys, recsys.versions as v; print(v.SETS[sys.argv[1]].torch)" "$1") || return
        "$bin/python" -m pip install --quiet --no-compile "torch==$torch" || return
    fi
    packaging/install.sh "$bin/python" auto --quiet --no-compile --constraint "$scratch/lowest.txt" \
        --editable . pytest pytest-timeout pytest-xdist hypothesis httpx pandas || return
    "$bin/recsys" doctor || return
    # Numba's cache beside the package is for the usual environment.
    NUMBA_CACHE_DIR=$scratch/numba-$1 "$bin/pytest" --quiet --numprocesses auto --maxprocesses 8 \
        --dist loadgroup -m "not simulated and not pairs" \
        tests/sharding tests/fbgemm_compat tests/training/test_compiling.py \
        tests/life_cycle/test_options.py tests/life_cycle/test_own.py
}

status=0
for set in "$@"; do
    if check "$set"; then result=passed; else result=FAILED status=1; fi
    echo "$set: $result" >>"$scratch/results.txt"
done
cat "$scratch/results.txt"
exit $status
