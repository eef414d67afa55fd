"""The benchmark: `python -m cute_vsum.bench`. Its command line is public; its modules are not."""
