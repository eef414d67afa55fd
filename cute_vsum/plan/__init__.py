"""Pure arithmetic that turns a description of a sum into launches. Standard library only."""
