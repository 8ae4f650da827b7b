"""Checks that an artifact runs, and measures how close it is to its source."""
