"""AutoAttack's standard ensemble (Croce and Hein, arXiv:2003.01690), as RobustBench runs it."""

from dataclasses import dataclass
from typing import ClassVar

from jaxrobust.attacks.apgd import APGD
from jaxrobust.attacks.fab import FABRun
from jaxrobust.attacks.square import Square
from jaxrobust.attacks.staged import Stage, StagedAttack
from jaxrobust.errors import check_counts
from jaxrobust.threats import Threat

# In L1 the reference moves runs from APGD-T to APGD-CE.
_L1_RESTARTS, _L1_TARGETS = 5, 5


@dataclass(frozen=True, kw_only=True)
class AutoAttack(StagedAttack):
    """APGD-CE, APGD-T, FAB-T and Square, each on what the others left.

    This is the standard ensemble of Croce and Hein (arXiv:2003.01690). Only the defaults compare
    with published figures.

    Args:
        steps: Steps in each run of APGD and FAB.
        targets: The likely classes that APGD-T and FAB-T aim at; in L1, APGD-T takes five at most.
        queries: Square's budget.

    Examples:
        >>> import jaxrobust as jrb
        >>> model = lambda x: x[:, 0] - 0.5  # Class 1 if the feature is above 0.5.
        >>> attack = jrb.attacks.AutoAttack()
        >>> jrb.run_attack(model, [[0.55], [0.9]], [1, 1], jrb.Linf(0.1), attack).success
        array([ True, False])
    """

    needs_gradients: ClassVar[bool] = False  # Square takes what gradients leave.

    steps: int = 100
    targets: int = 9
    queries: int = 5000

    def __post_init__(self) -> None:
        check_counts(**vars(self))

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        targets = 1 if targeted else min(self.targets, classes - 1)
        dense, sparse = (1, targets), (_L1_RESTARTS, min(targets, _L1_TARGETS))
        restarts, apgd_targets = threat.variant("AutoAttack", linf=dense, l2=dense, l1=sparse)
        by_cross_entropy = APGD(self.steps, restarts=restarts)
        by_dlr = APGD(self.steps, loss="dlr", targets=apgd_targets)
        return [
            *by_cross_entropy.stages(threat, classes, targeted=targeted),
            *by_dlr.stages(threat, classes, targeted=targeted),
            Stage("FAB-T", FABRun(self.steps, targets), targets),
            Stage("Square", Square(self.queries, rescale=False)),
        ]
