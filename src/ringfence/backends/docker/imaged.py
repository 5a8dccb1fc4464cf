"""TRANSITIONAL: use `image_layout`, and delete this file."""

from ringfence.backends.docker.image_layout import OURS, environment

__all__ = ["OURS", "environment"]
