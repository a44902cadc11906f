"""One builder for each `model_type`: it turns transformers' config into a list of blocks."""
