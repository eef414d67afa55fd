"""The card, its streams, and the scratch that they keep."""
