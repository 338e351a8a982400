"""AutoAttack's standard ensemble (Croce and Hein, arXiv:2003.01690), as RobustBench runs it."""

from dataclasses import dataclass
from typing import ClassVar

from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.fab import FABRun
from jaxrobust.attacks.square import Square
from jaxrobust.attacks.staged import Stage, StagedAttack
from jaxrobust.errors import check_count
from jaxrobust.threats import Threat


@dataclass(frozen=True, kw_only=True)
class AutoAttack(StagedAttack):
    """APGD-CE, APGD-T, FAB-T and Square, each on what the others left.

    Only the defaults compare with published figures.

    Args:
        steps: Steps in each run of APGD and FAB.
        targets: The likely classes that APGD-T and FAB-T aim at; in L1, APGD-T takes five at most.
        queries: Square's budget.
    """

    needs_gradients: ClassVar[bool] = False  # Square takes what gradients leave.

    steps: int = 100
    targets: int = 9
    queries: int = 5000

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_count(name, value)

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        sparse, targets = threat.order == 1, 1 if targeted else min(self.targets, classes - 1)
        ascents = (
            APGD(self.steps, restarts=5 if sparse else 1),
            APGD(self.steps, loss="dlr", targets=min(targets, 5) if sparse else targets),
        )
        return [
            *(
                stage
                for apgd in ascents
                for stage in apgd.stages(threat, classes, targeted=targeted)
            ),
            Stage("FAB-T", FABRun(self.steps, targets), targets),
            Stage("Square", Square(self.queries, rescale=False)),
        ]
