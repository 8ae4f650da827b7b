"""Embedders and rerankers: models that give one result for each input, and keep no cache."""
