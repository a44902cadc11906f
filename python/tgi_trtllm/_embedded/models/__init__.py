"""Models: from a folder of weights to a forward pass over a batch."""
