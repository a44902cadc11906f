"""A backend with no model: it repeats the prompt's tokens, to measure everything in front of it."""
