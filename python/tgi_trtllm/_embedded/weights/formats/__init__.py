"""One module for each way in which weights are stored and multiplied."""
