"""The `batch` command: survey the input, answer into a journal, then write the output."""
