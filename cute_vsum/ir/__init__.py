"""A reduction as a value, and its parts. Standard library only."""

from cute_vsum.ir.epilogues import DEVIATION, LOGSUMEXP, MEAN, ROOT, ROUND, UNROUNDED, VARIANCE, Epilogue
from cute_vsum.ir.mappings import TOTAL, Along, Gathered, Grouped, Listed, Mapping, resolved, row_dim
from cute_vsum.ir.problem import Factor, Leading, Outcome, Problem, Product, lower
from cute_vsum.ir.reduction import NO_EXTRAS, Extras, Precision, Reduction, Strategy, describe, norm_of_order
from cute_vsum.ir.terms import INPUT, Expression, Factored, Gather, Transform, factored
