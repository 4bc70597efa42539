"""`ldr bounds`."""

from ldr.cli.settings import Bounds
from ldr.cli.studies import conduct
from ldr.errors import LDRError, check_choice
from ldr.theory import figures, survey
from ldr.theory.families import FAMILIES


def run(config: Bounds) -> None:
    """Survey a family, and write its tables and figures."""
    check_choice("family", config.family, FAMILIES)
    if config.size is not None and config.family in ("coin", "threshold"):
        raise LDRError(f"family={config.family} has one parameter, and takes no size.")
    family = FAMILIES[config.family](*[] if config.size is None else [config.size])
    conduct(
        "bounds",
        config,
        lambda progress: survey(
            family,
            config.n,
            repeats=config.repeats,
            particles=config.particles,
            seed=config.seed,
            progress=progress,
        ),
        figures.bounds,
        shown=("results", "j", "dimension"),
    )
