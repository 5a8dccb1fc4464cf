from ringfence.git.index import MAX_SIZE, digest, is_index

__all__ = ["MAX_SIZE", "digest", "is_index"]
