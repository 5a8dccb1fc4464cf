"""Images: roots for sandboxes, unpacked into a store by digest."""

from ringfence.images.image import Image
from ringfence.images.sources import import_path, pull, resolve

__all__ = ["Image", "import_path", "pull", "resolve"]
