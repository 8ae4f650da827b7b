"""Decides what each build will be, before any weight is fetched."""
