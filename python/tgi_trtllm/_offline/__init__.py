"""Inference without a server.

llm, batch, ray_data ── Task ──> TaskRunner (this process, or replicas on Ray) ──> the router
                     <── Event ──
"""
