"""Which files a path, folder or glob stands for."""

from recsys.data.read.files.listing import Listing, find_files, has_files
from recsys.data.read.files.walk import natural_order

__all__ = ["Listing", "find_files", "has_files", "natural_order"]
