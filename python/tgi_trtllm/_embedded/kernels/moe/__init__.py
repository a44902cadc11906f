"""A mixture of experts: routing, and each token's experts."""
