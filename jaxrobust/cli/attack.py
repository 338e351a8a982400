"""`jaxrobust attack`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import numpy as np

from jaxrobust import attacks, training
from jaxrobust.cli import common, inputs, options
from jaxrobust.cli.limits import check_eps, limits_of
from jaxrobust.core.checks import check_labels
from jaxrobust.core.display import on_fresh_draws
from jaxrobust.errors import InputError
from jaxrobust.io import png
from jaxrobust.models import achieved, by_position, ready
from jaxrobust.runtime import chance_hint, predict, round_to_8_bits, run_attack
from jaxrobust.runtime.files import check_writable, write_atomically

_ATTACKS: dict[str, Callable[..., attacks.Attack]] = {
    "pgd": attacks.PGD,
    "fgsm": attacks.FGSM,
    "fast-gradient": attacks.FastGradient,
    "iterative-sign": attacks.IterativeSign,
    "fmn": attacks.FMN,
    "lbfgs": attacks.LBFGS,
    "first-success": attacks.FirstSuccess,
    "square": attacks.Square,
    "apgd": attacks.APGD,
    "fab": attacks.FAB,
    "autoattack": attacks.AutoAttack,
    "sparse": attacks.SparseEnsemble,
    "sparse-pgd": attacks.SparsePGD,
    "sigma-zero": attacks.SigmaZero,
    "sparse-rs": attacks.SparseRS,
    "parameter-search": attacks.ParameterSearch,
}
_UNIVERSAL = "universal-patch"


def run(command: options.Attack) -> None:
    name, attack = _chosen(command)
    nearest = isinstance(attack, attacks.MinimumNormAttack)
    uncapped = nearest and command.eps is None
    uncapped &= not (command.feature_eps or command.patch or command.transform)
    eps = options.Typed("inf") if uncapped else command.eps
    check_eps(command, eps)
    _check_image_folder(command)
    model = inputs.read_attacked_model(command)
    examples = inputs.read_examples(command, model)
    data, limits = examples.data, limits_of(command, eps, examples.split)
    if command.save_images is not None and not png.is_image(data.x):
        raise InputError(f"--save-images needs grey or RGB images, got shape {data.x.shape}")
    model, labelled = by_position(ready(model, data.x)), data.y is not None
    logits = predict(model, data.x)
    y = logits.argmax(axis=1) if data.y is None else check_labels(data.y, *logits.shape)
    known, settings = (
        {"y": y, "index": examples.index},
        ("target", "seed", "bfloat16", "batch_size"),
    )
    threat, fitted = limits.threat, {}
    if name == _UNIVERSAL:
        how = common.named(command, "target", "seed", *["steps"] * (command.steps is not None))
        threat = training.fit_patch(model, data.x, y, threat, **how)
        fitted = {"patch": threat.content}
    with common.saving_finished_rows(command, known, labelled):
        result = run_attack(model, data.x, y, threat, attack, **common.named(command, *settings))
    summary = {"attack": name, **limits.summary(command.json), "examples": len(y)}
    if labelled:
        summary["clean_accuracy"] = float(np.mean(~achieved(logits, y)))
        if hint := chance_hint(logits, y):
            print(hint, file=sys.stderr)
    caveat = ""
    if nearest:
        summary["failures"] = int((~result.success).sum())
        summary["median_distance"] = float(np.median(result.distance))
        caveat = "Distances are upper bounds: nearer examples may exist."
    if command.target is not None:
        # Missing a target says nothing of robustness: the example may be wrong in another way.
        summary |= {"target": command.target, "success_rate": float(result.success.mean())}
    elif not uncapped:
        summary["robust_accuracy"] = result.robust_accuracy
        caveat = "Robust accuracy is an upper bound: a stronger attack may lower it."
    if result.alpha is not None:
        summary["alpha"], caveat = result.alpha, f"{caveat}\n{on_fresh_draws(result.alpha)}".strip()
    rows = common.arrays_of(result) | known | fitted
    if command.save_images is not None:
        # The attack's own results are safe before more work begins.
        if command.out is not None:
            common.save_arrays(
                command.out, rows | common.mark(labelled), overwrite=command.overwrite
            )
        by_gradients = attack is not None and attack.needs_gradients
        how = common.named(command, "batch_size") | ({} if by_gradients else {"steps": 0})
        changed = replace(result, success=result.success & (result.distance > 0))
        rounded = round_to_8_bits(model, data.x, y, limits.threat, changed, command.target, **how)
        names = png.file_names(data, y, examples.index, logits.shape[1])
        for name, image in compress(zip(names, rounded.x_adv, strict=True), rounded.success):
            content = png.encoded(np.asarray(image))
            write_atomically(command.save_images / name, content, overwrite=False)
        summary["images_saved"] = int(rounded.success.sum())
        summary["images_lost_to_rounding"] = int((changed.success & ~rounded.success).sum())
        command = replace(command, out=None)
    common.finish_evaluation(command, summary, rows, caveat, labelled)


def _chosen(command: options.Attack) -> tuple[str, attacks.Attack | None]:
    """With None the library chooses, and fits its choice to the model and the threat."""
    is_sparse = command.norm == "l0" or command.patch is not None
    usual = "parameter-search" if command.transform else "sparse" if is_sparse else "pgd"
    name = command.attack or usual
    tuning = common.named(command, "steps", "step_size", "queries", "restarts")
    if name != _UNIVERSAL:
        attack = common.build(name, _ATTACKS[name], **tuning)
        return name, None if name == usual != "pgd" else attack
    if command.patch is None:
        raise InputError(f"{name} needs --patch, such as 5x5")
    common.build(name, lambda steps=None: None, **tuning)
    return name, None


def _check_image_folder(command: options.Attack) -> None:
    """Images of an earlier run would pass for this one's, so even --overwrite does not mix them."""
    if command.save_images is None:
        return
    if command.transform or command.noise is not None:
        raise InputError("--save-images does not apply with --transform or --noise: use --out")
    folder = command.save_images.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--save-images needs a new or empty folder, and {folder} is not one")
    check_writable(folder / "image.png", overwrite=False)
