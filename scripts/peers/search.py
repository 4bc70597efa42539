"""A search that reaches far into a grid for few fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

Setting = dict[str, Any]


class Ladder(NamedTuple):
    """One option's values in order, and the one to start from."""

    rungs: tuple
    start: Any


def climb(loss: Callable[[Setting], float], ladders: dict[str, Ladder], trials: int) -> Setting:
    """Move each option in turn along its ladder while that lowers the loss.

    It ends where no step helps, or once `trials` settings have been tried.
    """
    best = {name: ladder.start for name, ladder in ladders.items()}
    lowest, tried = loss(best), [best]
    before = None
    while best != before:
        before = best
        for name, (rungs, _) in ladders.items():
            here = rungs.index(best[name])
            for onward in (rungs[here + 1 :], rungs[:here][::-1]):
                for value in onward:
                    setting = best | {name: value}
                    if setting in tried or len(tried) == trials:
                        break
                    tried.append(setting)
                    if not (found := loss(setting)) < lowest:  # so that NaN loses too
                        break
                    best, lowest = setting, found
                if best[name] != rungs[here]:
                    break
    return best
