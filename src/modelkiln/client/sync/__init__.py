"""Keeps a device on the versions that are due to it."""
