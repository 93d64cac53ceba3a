"""Which files a path, folder or glob stands for."""

from recsys.data.readers.files.listing import Listing, find_files, has_files
from recsys.data.readers.files.walk import natural_order

__all__ = ["Listing", "find_files", "has_files", "natural_order"]
