"""Sums by groups. They share the terms, the accumulators and the sinks with every other sum."""
