"""Finding a model's files, on disk or on the Hub, and reading what the router needs from them."""
