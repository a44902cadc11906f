"""N-gram drafts."""
