"""The payoff ledger: whether a region's recordings are repaid by the calls that they serve.

All sums are microseconds of the cost model. None comes from a clock or depends on what a cache holds, so two runs of a
seeded script compile the same things at the same calls.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from astjit.compiler.costs import eager_cost
from astjit.ir.graph import Graph
from astjit.ops.effects import is_call

TRIES = 8  # a region may owe this many times the price of compiling all its code once

# The shares of its price that a recording owes.
IN_FULL = 1.0  # as if it were compiled, since its next use would do that
UNFINISHED = 0.25
PROGRESS = 0.0  # it adds an arm, lets a size vary or meets a new dtype or rank, and there is only so much of that

_STEP = 10.0  # of a recording
_COMPILING = 15_000.0  # any variant
_COMPILING_A_CALL = 5_000.0
_DIVIDING = 10_000.0  # a function anew
_REPLAY = 4.0  # the guards, and the Python around a graph
_MISFIT = 0.5  # guards that fail
_EXIT = 0.3  # of the eager cost: a run that is given up and undone
_SLIGHT = _COMPILING / 2000  # a gain that takes thousands of calls to repay even the least compiling
_MEMORY = 0.9  # how much of the trend is left after each miss
_RETRY = 20  # a second attempt waits until Python has spent this many times its price


@dataclass
class Reserve:
    """What the regions of one target share, so that many small ones cannot add up to a large debt."""

    credit: float = 400_000.0  # beyond each region's own limit, first come first served
    slight_regions: int = 24  # that may be compiled though their gain is slight


@dataclass(slots=True)
class Tally:
    """What a call of one variant's statements costs in Python, and how its calls have ended since the last `settle`."""

    cost: float
    served: int = 0
    misfits: int = 0
    exits: int = 0

    @property
    def gain(self) -> float:
        return self.cost - _REPLAY

    def settle(self) -> float:
        """Give what those calls have gained, and start counting again."""
        total = self.served * self.gain - self.misfits * _MISFIT - self.exits * _EXIT * self.cost
        self.served = self.misfits = self.exits = 0
        return total


class Ledger:
    """One region's account."""

    def __init__(self, reserve: Reserve, is_suspect: bool) -> None:
        """A region is suspect if it is called from statements that did not repay, for it may have the same fault."""
        self._tries = TRIES // 2 if is_suspect else TRIES
        self._reserve = reserve
        self._debt = 0.0
        self._size = 0.0  # the price of compiling all its code once
        self._weights: set[str] = set()
        self._cost = _REPLAY  # of a call in Python, by the latest recording
        self._recorded = 0.0  # the price of all its recordings alone
        self._trend = 0.0  # the gains less the misses, with the latest weighing most

    def charge(self, graph: Graph, steps: int, weights: Collection[str], share_owed: float) -> None:
        """Enter a recording that read the weights with these names, and for which this share of the price is owed.

        One region may serve many Layers, like the blocks of a network, so each with new weights raises its limit.
        """
        price = _STEP * steps + _COMPILING + _COMPILING_A_CALL * sum(map(is_call, graph.nodes()))
        is_new = len(self._weights.intersection(weights)) < len(weights) / 4
        self._weights.update(weights)
        self._size = max(self._size + is_new * price, price)
        self._cost = max(eager_cost(graph), _REPLAY)
        self._recorded += _STEP * steps
        self._debt += share_owed * price

    def is_worth_starting(self, first: Tally) -> bool:
        """Whether a region's first variant can repay, and if only very slowly, whether the reserve allows for that."""
        if 0 < first.gain < _SLIGHT:
            self._reserve.slight_regions -= 1
            return self._reserve.slight_regions >= 0
        return first.gain > 0

    def note_miss(self, tallies: Iterable[Tally]) -> None:
        """Enter a call that no variant has served, and all those since the last such call."""
        gained = sum(tally.settle() for tally in tallies)
        self._debt -= gained
        self._trend = _MEMORY * self._trend + gained - self._cost

    def can_afford_more(self, tallies: Collection[Tally]) -> bool:
        """Whether one more recording is within the limit, and would not make the search cost more than it finds."""
        if len(tallies) >= TRIES and all(tally.gain < _MISFIT * len(tallies) / 2 for tally in tallies):
            return False
        overdraft = self._debt - (self._tries - 1) * self._size
        if 0 < overdraft <= self._reserve.credit:
            self._reserve.credit -= overdraft
            self._debt -= overdraft
            return True
        return overdraft <= 0

    @property
    def is_losing(self) -> bool:
        """Whether the misses of late outweigh the calls that were served."""
        return self._trend < 0

    @property
    def had_much_to_gain(self) -> bool:
        return self._cost > 2 * _REPLAY

    @property
    def calls_before_retrying(self) -> int:
        return round(_RETRY * (self._recorded + self._size + 2 * _DIVIDING) / self._cost)
