#!/bin/sh
# pip install, with the TorchRec and FBGEMM that go with the environment's torch, or with torch
# 2.13.0 where it has none, and with the build of FBGEMM that the machine needs. The Makefile, the
# Docker images and the checks of the wheel and of other versions all install through this.
#
#   packaging/install.sh PYTHON auto|cpu|cuda PIP_ARGUMENTS...
set -eu
python=$1
build=$2
shift 2
here=$(cd "$(dirname "$0")" && pwd)

if [ "$build" = auto ]; then
    if nvidia-smi -L >/dev/null 2>&1 && [ "$(uname -m)" = x86_64 ]; then build=cuda; else build=cpu; fi
fi
case $build in
    cpu) set -- "$here/fbgemm-cpu" "$@" ;;
    cuda) ;;
    *) echo "The build must be auto, cpu or cuda, not '$build'." >&2; exit 2 ;;
esac

constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT
"$python" -P "$here/../recsys/versions.py" "$build" >"$constraints"

# The two builds write the same folder, so pip cannot swap one for the other.
present=$("$python" -m pip list --format=freeze 2>/dev/null || true)
has() { echo "$present" | grep -qiE "$1"; }
if [ "$build" = cuda ]; then other='^fbgemm[-_]gpu[-_]cpu=='; else other='^fbgemm[-_]gpu==[^+]*(\+cu.*)?$'; fi
if has "$other"; then "$python" -m pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu; fi
if [ "$build" = cuda ] && has '^torch==.*\+cpu$'; then "$python" -m pip uninstall -y torch; fi

"$python" -m pip install --constraint "$constraints" "$@"
"$python" -m pip check
