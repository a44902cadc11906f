"""Query and key norms, RoPE and the write to the KV cache."""
