"""Vision towers: transformers' own modules, which turn an image into the decoder's embeddings."""
