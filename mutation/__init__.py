"""Evidence that every guard is needed."""
