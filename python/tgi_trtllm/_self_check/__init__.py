"""Starts real servers on this machine, and holds their answers against transformers."""
