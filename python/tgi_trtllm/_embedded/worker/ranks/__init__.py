"""Several ranks: the leader's worker in this process, and each follower's in one of its own."""
