"""An audit's verdicts, and what follows from them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Integer, Shaped

from jaxrobust.certify.statistics import check_probability, clopper_pearson
from jaxrobust.core.display import Summarised, on_fresh_draws
from jaxrobust.threats import Threat

VERDICTS = "certified", "undecided", "broken", "misclassified"
CERTIFIED, UNDECIDED, BROKEN, MISCLASSIFIED = VERDICTS

# Now and then Square finds an example, or a gradient fails its checks, by luck.
_LUCKY_SHARE = 0.002


@dataclass(frozen=True, repr=False)
class Audit(Summarised):
    """One verdict per example. The four masks are disjoint and cover the data."""

    threat: Threat
    seed: int
    y: Integer[np.ndarray, " batch"]
    """The labels, or without any the model's predictions."""
    stage: Shaped[np.ndarray, " batch"]
    """What decided each example: "clean", "bounds", "branching", an attack's name, or ""."""
    x_adv: Float[np.ndarray, " batch *features"]
    """The adversarial example where broken, and otherwise the input."""
    margin: Float[np.ndarray, " batch"]
    """The proved lower bound on the label's lead; -inf where none was computed."""
    zero_gradient: Bool[np.ndarray, " batch"]
    """Correctly classified, with an input gradient that is zero or not a number."""
    notes: tuple[str, ...]
    """What was skipped or added, and why."""
    verdicts: Shaped[np.ndarray, " batch"]
    """Each is "certified", "undecided", "broken" or "misclassified"."""
    without_gradients: Bool[np.ndarray, " batch"] | bool = False
    """Broken by a search that takes no gradients, after those that do had failed."""
    false_gradient: Bool[np.ndarray, " batch"] | bool = False
    """With a gradient that does not explain how the model's output changes nearby."""
    cut_short: tuple[str, ...] = ()
    """The work that `seconds` left unfinished. The bracket still holds, but is wider for it."""
    labelled: bool = True
    """False if `y` was None. The figures then measure stability, not accuracy."""
    proofs_sought: bool = True
    """False with `prove=False`."""
    hint: str = ""
    """What to check, if clean accuracy is near chance."""
    eps_text: str | None = None
    """eps as the user wrote it, such as "2/255"."""
    alpha: float | None = None
    """For a model that draws noise: the chance that a sound example is called broken or wrong."""
    when_noisy: str = ""
    """For such a model, when a prediction counts as kept, such as "by majority vote"."""

    @property
    def misclassified(self) -> Bool[np.ndarray, " batch"]:
        """Wrong with no attack."""
        return self.verdicts == MISCLASSIFIED

    @property
    def certified(self) -> Bool[np.ndarray, " batch"]:
        """Proved: no point in the threat changes the prediction."""
        return self.verdicts == CERTIFIED

    @property
    def undecided(self) -> Bool[np.ndarray, " batch"]:
        """Neither broken nor certified."""
        return self.verdicts == UNDECIDED

    @property
    def broken(self) -> Bool[np.ndarray, " batch"]:
        """An attack succeeded, and `x_adv` holds the example."""
        return self.verdicts == BROKEN

    @property
    def bracket(self) -> tuple[float, float]:
        """True robust accuracy on these examples lies between these two."""
        return float(self.certified.mean()), float((self.certified | self.undecided).mean())

    def population_bracket(self, confidence: float = 0.95) -> tuple[float, float]:
        """The same for the distribution, if the examples are independent draws from it."""
        check_probability("confidence", confidence)
        counts = [(~self.certified).sum(), (self.certified | self.undecided).sum()]
        uncertified, surviving = clopper_pearson(counts, len(self.y), (1 - confidence) / 2)
        return float(1 - uncertified), min(float(surviving) / (1 - (self.alpha or 0)), 1.0)

    @property
    def masking_signs(self) -> list[str]:
        """Evidence that gradients mislead, in which case the upper end is probably too high."""
        signs, by_luck = [], max(_LUCKY_SHARE * len(self.y), 1)
        if (count := np.count_nonzero(self.without_gradients)) > by_luck:
            signs.append(f"Square, which uses no gradients, broke {count} that gradients did not.")
        if count := (self.zero_gradient & ~self.certified).sum():
            signs.append(f"The input gradient is zero or NaN on {count} uncertified examples.")
        if (count := (self.false_gradient & ~self.certified).sum()) > by_luck:
            signs.append(f"The gradient disagrees with the model on {count} uncertified examples.")
        return signs

    def summary(self) -> dict[str, Any]:
        """Plain values, ready for JSON. Without labels no key speaks of accuracy."""
        measure = "accuracy" if self.labelled else "stability"
        clean = {"clean_accuracy": float((~self.misclassified).mean())} if self.labelled else {}
        return {
            "examples": len(self.y),
            "measures": measure,
            **clean,
            f"certified_{measure}": self.bracket[0],
            f"unbroken_{measure}": self.bracket[1],
            "population_bracket_95": list(self.population_bracket()),
            **{name: int((self.verdicts == name).sum()) for name in VERDICTS},
            "decided_by": dict(Counter(self.stage[~self.undecided].tolist()).most_common()),
            "masking_signs": self.masking_signs,
            "cut_short": list(self.cut_short),
            "notes": list(self.notes),
            "hint": self.hint or None,
            **({} if self.alpha is None else {"alpha": self.alpha, "when_noisy": self.when_noisy}),
        }

    def headline(self) -> str:
        """The bracket as a sentence."""
        lower, upper = outwards(*self.bracket)
        share = f"Between {lower} and {upper}" if self.undecided.any() else f"Exactly {lower}"
        return f"{share} {self._claim()}"

    def upper_end(self) -> str:
        """The same for what the attacks show alone."""
        return f"At most {outwards(*self.bracket)[1]} {self._claim()}"

    def limit(self) -> str:
        """The threat's eps in words, such as "2/255"."""
        eps = self.threat.aligned(self.x_adv.shape).eps
        own = f"each {'feature' if eps.ndim > 1 else 'one'}'s own eps"
        return self.eps_text or (own if eps.ndim else self.threat.size_in_words(float(eps)))

    def statistical_terms(self) -> list[str]:
        """What the verdicts on a model that draws noise rest on; nothing for any other."""
        return [] if self.alpha is None else [on_fresh_draws(self.alpha)]

    def _claim(self) -> str:
        holds = "stay correct" if self.labelled else "keep their prediction"
        holds = f"{holds} {self.when_noisy}".strip()
        threat = self.threat.in_words(self.limit())
        return f"of these {len(self.y):,} examples {holds} under every {threat}."

    def _lines(self) -> list[str]:
        summary = self.summary()
        counts = (f"{summary[verdict]:,} {verdict}" for verdict in VERDICTS)
        stages = (f"{name} {count:,}" for name, count in summary["decided_by"].items())
        lower, upper = summary["population_bracket_95"]
        late = ", ".join(self.cut_short)
        return [
            self.headline(),
            *([f"Cut short by the time limit: {late}."] if late else []),
            f"Verdicts: {', '.join(counts)}.",
            f"Decided by: {', '.join(stages) or 'nothing'}.",
            f"On new data like this, with 95% confidence: between {lower:.1%} and {upper:.1%}.",
            *self.statistical_terms(),
            *(f"Sign of masked gradients: {sign}" for sign in self.masking_signs),
            *self.notes,
            *filter(None, [self.hint]),
        ]


def outwards(lower: float, upper: float) -> tuple[str, str]:
    """A bracket as percentages, rounded so that it stays true."""
    lower, upper = np.floor(lower * 1e4 + 1e-6) / 1e4, np.ceil(upper * 1e4 - 1e-6) / 1e4
    return f"{lower:.2%}", f"{abs(upper):.2%}"
