"""The posterior of the groupings' effects, with the heads integrated out.

A sampler's few draws of thousands of effects are noisy, and an optimiser leaves them near their
mode but not at it. Over the posterior the gradient averages zero, so all the draws are moved
together, by Newton steps, until theirs does. Each step solves every head, and then one sparse
system over all the groupings, in which a head stands as an intercept of equal reach. So time and
memory are linear in the rows and the levels.
"""

from ldr.fitted.backfitting.newton import Backfit, LevelPrior, backfit

__all__ = ["Backfit", "LevelPrior", "backfit"]
