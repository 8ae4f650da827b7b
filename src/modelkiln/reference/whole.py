"""The logits of a source of any family that transformers has, by its own whole forward pass."""

from pathlib import Path

import numpy as np

from modelkiln.reference.pretrained import Pretrained


def save_logits(saved: Pretrained, sequences: dict[Path, list[int]], threads: int) -> str | None:
    """Each sequence's go to its file. Returns the cause if transformers cannot give them."""
    import torch

    from modelkiln.reference import layerwise, original

    device = layerwise.start_torch(threads)
    try:
        source = original.Original(saved, None, device)
        logits = (source.own_logits(torch.tensor([t], device=device)) for t in sequences.values())
        for path, rows in zip(sequences, logits, strict=True):
            np.save(path, rows[0].cpu().numpy())
    except (MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers raises every kind
        cause = error.__cause__ or error
        return f"transformers cannot run its source ({type(cause).__name__}: {str(cause)[:200]})"
    return None
