"""Quantizes so that the model's outputs on some text stay close to the source's."""
