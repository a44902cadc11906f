"""Which pages of the KV cache each sequence holds. Nothing here touches a tensor."""
