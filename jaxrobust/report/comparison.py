"""Saved audits of the same data, side by side."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.auditing import VERDICTS
from jaxrobust.core.display import STABILITY, on_fresh_draws, printable, written
from jaxrobust.errors import InputError, refusing
from jaxrobust.report.rendering import TITLES, Report, bracket, render
from jaxrobust.runtime import PathLike

SUMMARY_FILE, SUMMARY_VERSION = "audit.json", 1
_NORMS = {"linf": "L-infinity", "l2": "L2", "l1": "L1"}


@dataclass(frozen=True)
class Saved:
    """What one audit.json says."""

    path: Path
    name: str
    stored: dict[str, Any]
    verdicts: np.ndarray

    @property
    def measure(self) -> str:
        return self.stored.get("measures", "accuracy")

    @property
    def threat(self) -> str:
        eps = self.stored.get("eps_text") or written(self.stored["eps"])
        words = self.stored.get("threat") or f"{_NORMS[self.stored['norm']]} up to {eps}"
        return f"{words}, {noisy}" if (noisy := self.stored.get("when_noisy")) else words

    @property
    def threat_key(self) -> tuple[str, float, str]:
        """Equal for equal threats, however their eps was typed."""
        rest = [self.stored.get(name) for name in ("bounds", "features", "threat", "when_noisy")]
        return self.stored["norm"], self.stored["eps"] or 0, json.dumps(rest, sort_keys=True)

    @property
    def has_fallen(self) -> np.ndarray:
        return np.isin(self.verdicts, ("broken", "misclassified"))

    @property
    def bracket(self) -> tuple[float, float]:
        return float(np.mean(self.verdicts == "certified")), float(np.mean(~self.has_fallen))

    @property
    def warnings(self) -> list[str]:
        late = ["The time limit cut it short."] * bool(self.stored.get("cut_short"))
        masked = ["Its gradients may be masked."] * bool(self.stored.get("masking_signs"))
        # The first release made some false certificates, and wrote no `cut_short`.
        old = ["Its certificates may be false: audit it again."] * ("cut_short" not in self.stored)
        noisy = [on_fresh_draws(self.stored["alpha"])] if "alpha" in self.stored else []
        return [*late, *masked, *old, *noisy, *filter(None, [self.stored.get("hint")])]

    def row(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        counts = {verdict: int(np.sum(self.verdicts == verdict)) for verdict in VERDICTS}
        about = {"model": self.name, "path": str(self.path), "date": self.stored.get("date")}
        figures = {"clean_accuracy": self.stored.get("clean_accuracy"), "bracket": self.bracket}
        return about | {"threat": self.threat} | figures | counts | {"warnings": self.warnings}


def compare(*paths: PathLike) -> Report:
    """Set audits of the same data side by side, and say where one model is proved more robust.

    Args:
        paths: Folders that `jaxrobust audit` wrote, or their audit.json files.

    Returns:
        The page, to `save` or to look at.
    """
    return comparison_report(comparison(paths))


def comparison(paths: Sequence[PathLike]) -> dict[str, Any]:
    """Plain values, ready for JSON."""
    audits = _named_apart([_read(file) for path in paths for file in _files(Path(path))])
    if len(audits) < 2:
        raise InputError("a comparison needs at least two audits")
    for other in audits[1:]:
        _check_comparable(audits[0], other)
    by_threat = defaultdict(list)
    for one in sorted(audits, key=lambda one: one.threat_key):
        by_threat[one.threat_key].append(one)
    threats = [
        {
            "threat": group[0].threat,
            "audits": [one.row() for one in group],
            "findings": [_finding(*pair) for pair in itertools.combinations(group, 2)],
        }
        for group in by_threat.values()
    ]
    return {"examples": len(audits[0].verdicts), "measures": audits[0].measure, "threats": threats}


def comparison_report(found: dict[str, Any]) -> Report:
    lines = [f"{TITLES[found['measures']]} on the same {found['examples']:,} examples."]
    lines += [STABILITY] * (found["measures"] == "stability")
    for group in found["threats"]:
        lines += ["", f"{group['threat']}:"]
        for row in group["audits"]:
            span, clean = bracket(*row["bracket"]), row["clean_accuracy"]
            clean = "" if clean is None else f"  clean {clean:7.2%}"
            lines.append(f"  {span:>18}{clean}  {row['model']}")
            lines += [f"      {warning}" for warning in row["warnings"]]
        lines += group["findings"]
    return Report(render("comparison.html", **found), "\n".join(map(printable, lines)))


def _files(path: Path) -> list[Path]:
    if (path := path.expanduser()).is_file():
        return [path]
    if not (found := [*path.glob(SUMMARY_FILE), *sorted(path.glob(f"eps-*/{SUMMARY_FILE}"))]):
        raise InputError(
            f"{path} {f'has no {SUMMARY_FILE}' if path.exists() else 'does not exist'}"
        )
    return found


def _read(file: Path) -> Saved:
    damaged = f"{file} is damaged, or is not an audit's {SUMMARY_FILE}"
    with refusing(damaged, ValueError, KeyError, TypeError, IndexError):
        stored = json.loads(file.read_bytes())
        if stored["version"] > SUMMARY_VERSION:
            raise InputError(f"{file} has format version {stored['version']}: upgrade jaxrobust")
        name = stored.get("model") or file.absolute().parent.name
        saved = Saved(file, str(name), stored, np.array(stored["verdicts"], str))
        is_whole = saved.verdicts.shape == (stored["examples"],) and stored["data_hash"]
        if not (is_whole and np.isin(saved.verdicts, VERDICTS).all() and saved.threat):
            raise InputError(damaged)
    return saved


def _named_apart(audits: list[Saved]) -> list[Saved]:
    """Two models may both be model.onnx."""
    counts = Counter((one.name, one.threat_key) for one in audits)
    twice = {name for (name, _), count in counts.items() if count > 1}
    return [
        replace(one, name=f"{one.name} ({one.path.parent})") if one.name in twice else one
        for one in audits
    ]


def _check_comparable(first: Saved, other: Saved) -> None:
    if first.measure != other.measure:
        raise InputError(f"{first.path} measures {first.measure}, and {other.path} {other.measure}")
    # Models may crop the same photographs, or number the same classes, each in its own way.
    hashes = ((first.stored.get(h), other.stored.get(h)) for h in ("data_hash", "source_hash"))
    if not any(ours is not None and ours == theirs for ours, theirs in hashes):
        raise InputError(
            f"{first.path} and {other.path} are audits of different data ({len(first.verdicts)} "
            f"and {len(other.verdicts)} examples): repeat --data, --split and --limit"
        )


def _finding(one: Saved, other: Saved) -> str:
    one, other = sorted((one, other), key=lambda saved: saved.bracket, reverse=True)
    wins, losses = (
        int(np.sum((a.verdicts == "certified") & b.has_fallen))
        for a, b in ((one, other), (other, one))
    )
    if one.bracket[0] > other.bracket[1]:
        verdict = f"{one.name} is proved more robust than {other.name} on these examples."
    elif len({*one.bracket, *other.bracket}) == 1:
        verdict = f"{one.name} and {other.name} are proved equally robust on these examples."
    else:
        verdict = (
            f"The brackets of {one.name} and {other.name} overlap, so neither is proved ahead."
        )
    return (
        f"{verdict} The first is certified where the second fails on {wins} examples, and the "
        f"reverse holds on {losses}."
    )
