"""The sizes of the engine's caches, which libraries and the memory estimate follow."""

PAGE = 16
"""The tokens in a page of keys and values."""
REVOCABLE = 8
"""How many of a sequence's last tokens can be taken back out of its state: a verified draft's."""
CHECKPOINTS = 2
"""How many saved states have room even while every sequence runs."""


def pages_of(tokens: int) -> int:
    return -(-tokens // PAGE)


def pool_pages(window: int | None, sequences: int, capacity: int, chunk: int) -> int:
    """The pages for layers with some window, where all sequences have `capacity` tokens together.

    A sequence may begin and end inside a page, and need a copy of one that it shares.
    """
    whole = pages_of(capacity) + 2 * sequences
    if window is None:
        return whole
    each = pages_of(window + REVOCABLE) + 3
    return min((sequences + CHECKPOINTS) * each + pages_of(chunk), whole)
