"""Owns the device: turns a plan into kernel launches, and never waits for them."""
