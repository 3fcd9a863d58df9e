"""What a run has spent of its budgets."""

from bisect import bisect_right

from ecosched.tracker.rundir import Budget, Sample


class Spending:
    def __init__(self, budgets: list[Budget]) -> None:
        self._budgets = budgets
        self._spent = [0.0] * len(budgets)
        self._energy_j = 0.0

    def add(self, sample: Sample) -> None:
        joules, self._energy_j = sample.energy_j - self._energy_j, sample.energy_j
        for index, budget in enumerate(self._budgets):
            slot = bisect_right(budget.changes_at, sample.time)
            self._spent[index] += joules * budget.per_joule[slot]

    def exhausted(self) -> Budget | None:
        pairs = zip(self._budgets, self._spent, strict=True)
        return next((budget for budget, spent in pairs if spent >= budget.limit), None)
