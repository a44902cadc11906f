"""What `batch` and `capture` share: reading rows, resuming, and spreading work over replicas."""
