#!/bin/sh
# pip install, with the build of FBGEMM that the machine needs. The Makefile, the Docker images
# and the check of the wheel all install through this.
#
#   packaging/install.sh PYTHON auto|cpu|cuda PIP_ARGUMENTS...
set -eu
python=$1
build=$2
shift 2

if [ "$build" = auto ]; then
    if nvidia-smi -L >/dev/null 2>&1; then build=cuda; else build=cpu; fi
fi
case $build in
    cpu) set -- "$(cd "$(dirname "$0")" && pwd)/fbgemm-cpu" "$@" ;;
    cuda) ;;
    *) echo "The build must be auto, cpu or cuda, not '$build'." >&2; exit 2 ;;
esac

# The two builds write the same folder, so pip cannot swap one for the other.
present=$("$python" -m pip list --format=freeze 2>/dev/null | grep -iE '^fbgemm[-_]gpu==' || true)
case $build:$present in
    *: | cpu:*+cpu) ;;
    cpu:* | cuda:*+cpu) "$python" -m pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu torch ;;
esac

"$python" -m pip install "$@"
"$python" -m pip check
