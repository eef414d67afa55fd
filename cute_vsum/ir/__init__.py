"""A reduction as a value, and its parts. Standard library only."""
