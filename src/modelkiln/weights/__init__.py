"""Converts and quantizes weights."""
