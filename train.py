"""The same as `recsys train`, as in `torchrun --nproc-per-node 2 train.py model=dlrm`."""

import sys

from recsys.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
