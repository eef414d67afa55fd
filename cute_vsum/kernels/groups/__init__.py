"""Sums by groups. They share the terms, the accumulators and the epilogues with every other sum."""
