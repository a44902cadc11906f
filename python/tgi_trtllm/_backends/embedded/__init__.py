"""Serves the bridge with the engine in `tgi_trtllm._embedded`."""
