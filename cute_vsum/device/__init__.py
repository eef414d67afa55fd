"""The card, its streams, and the workspace that they keep."""
