"""Turns conversations into prompts, and tokens into answers. It runs no model."""
