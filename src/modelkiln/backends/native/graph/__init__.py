"""What the model computes: the Relax functions that MLC's engine calls."""
