"""The attacks on `L0` and `Patch`, one after another."""

from dataclasses import dataclass
from typing import ClassVar

from jaxrobust.attacks.sigma_zero import SigmaZero
from jaxrobust.attacks.sparse_pgd import SparsePGD
from jaxrobust.attacks.sparse_rs import SparseRS
from jaxrobust.attacks.staged import Stage, StagedAttack
from jaxrobust.threats import Threat


@dataclass(frozen=True)
class SparseEnsemble(StagedAttack):
    """`SparsePGD`, `SigmaZero` and `SparseRS`, each on what the others left.

    It is the default for `L0` and `Patch`. No one of them is the strongest on every network, and
    any that does not serve the threat is left out.

    Args:
        by_gradients: The first stage.
        nearest: The second, or None, as a model that draws noise needs.
        by_queries: The last, or None.
    """

    needs_gradients: ClassVar[bool] = False  # Queries take what gradients leave.

    by_gradients: SparsePGD = SparsePGD(25)  # noqa: RUF009
    nearest: SigmaZero | None = SigmaZero(250)  # noqa: RUF009
    by_queries: SparseRS | None = SparseRS(1000)  # noqa: RUF009

    def stages(self, threat: Threat, classes: int, *, targeted: bool) -> list[Stage]:
        stages = self.by_gradients.stages(threat, classes, targeted=targeted)
        if self.nearest is not None and threat.name == "l0":
            stages.append(Stage("Sigma-zero", self.nearest))
        if self.by_queries is not None and threat.name in ("l0", "patch"):
            stages.append(Stage("Sparse-RS", self.by_queries))
        return stages
