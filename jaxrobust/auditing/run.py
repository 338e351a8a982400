"""Carry out the plans in order and on time, and keep them saved."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from jaxrobust.auditing.display import Display
from jaxrobust.auditing.ledger import Ledger
from jaxrobust.auditing.methods import Finding
from jaxrobust.auditing.plan import Plan
from jaxrobust.auditing.progress import ProgressFile
from jaxrobust.auditing.result import Audit
from jaxrobust.runtime import timing


class Run:
    """The work goes on in one thread, while the caller's draws, saves and watches the clock."""

    def __init__(
        self,
        plans: list[Plan],
        file: ProgressFile | None,
        display: Display,
        announce: Callable[[Audit], object],
    ) -> None:
        self._plans, self._file, self._display, self._announce = plans, file, display, announce
        self._lock, self._has_ended = threading.Lock(), False

    def until(self, deadline: float) -> list[Audit]:
        if self._file:
            self._file.save(self._lock)
        try:
            with suppress(timing.OutOfTime):
                timing.by_deadline(deadline, self._work, self._tick)
        finally:
            with self._lock:
                self._has_ended = True
                results = [plan.result() for plan in self._plans]
            if self._file:
                self._file.save(self._lock)
        return results

    def _tick(self) -> None:
        self._display.draw()
        if self._file and self._file.is_due():
            self._file.save(self._lock)

    def _work(self) -> None:
        """Attacks go up from the smallest eps and proofs go down, each handing on its finds."""
        rising = sorted(self._plans, key=lambda plan: plan.ledger.task.threat.eps.max())
        # A compilation keeps only one core busy.
        with timing.meanwhile(step.method.warm_up for step in rising[0].steps):
            for place in range(max(len(plan.steps) for plan in rising)):
                plans = [plan for plan in rising if place < len(plan.steps)]
                plans = plans[::-1] if plans[0].steps[place].proves else plans
                for index, plan in enumerate(plans):
                    self._step(plan, place, [earlier.ledger for earlier in plans[:index]])

    def _step(self, plan: Plan, place: int, earlier: list[Ledger]) -> None:
        step, ledger = plan.steps[place], plan.ledger
        name = step.method.name
        if len(self._plans) > 1:
            name += f" at {ledger.task.threat.eps.max():.4g}"
        self._display.begin(name, ledger)
        for other in earlier:
            if step.proves:
                known = ledger.proofs_from(other)
            else:
                known = ledger.rejudged(other.x_adv, other.stage, other.without_gradients)
            self._take(ledger, [known])
        self._take(ledger, step.method.work(ledger.undecided, step.budget))
        step.is_finished = True
        if place + 1 == plan.attacks_first and not self._has_ended:
            self._announce(replace(plan.result(), cut_short=()))

    def _take(self, ledger: Ledger, findings: Iterable[Finding]) -> None:
        for found in findings:
            with self._lock:
                if self._has_ended:
                    raise timing.OutOfTime
                ledger.record(found)
            self._display.advance(found.done)
