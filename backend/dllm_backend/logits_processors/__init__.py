"""What requests do to the logits before an algorithm sees them, one kind per file."""
