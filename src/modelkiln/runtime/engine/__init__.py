"""Generates tokens: the scheduler, the model that it steps, and sampling."""
