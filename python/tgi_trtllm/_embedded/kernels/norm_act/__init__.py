"""The elementwise work between matmuls."""
