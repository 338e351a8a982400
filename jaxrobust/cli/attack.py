"""`jaxrobust attack`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import numpy as np

from jaxrobust import attacks
from jaxrobust.cli import common, inputs, options
from jaxrobust.cli.limits import check_eps, limits_of
from jaxrobust.core.checks import check_labels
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
}


def run(command: options.Attack) -> None:
    tuning = common.named(command, "steps", "step_size", "queries", "restarts")
    attack = common.build(command.attack, _ATTACKS[command.attack], **tuning)
    nearest = isinstance(attack, attacks.MinimumNormAttack)
    uncapped = nearest and command.eps is None and not command.feature_eps
    eps = options.Typed("inf") if uncapped else command.eps
    check_eps(command, eps)
    _check_image_folder(command)
    model = inputs.read_model(command)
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
    with common.saving_finished_rows(command, known, labelled):
        result = run_attack(
            model, data.x, y, limits.threat, attack, **common.named(command, *settings)
        )
    summary = {"attack": command.attack, **limits.summary(command.json), "examples": len(y)}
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
    rows = common.arrays_of(result) | known
    if command.save_images is not None:
        # The attack's own results are safe before more work begins.
        if command.out is not None:
            common.save_arrays(
                command.out, rows | common.mark(labelled), overwrite=command.overwrite
            )
        how = common.named(command, "batch_size") | ({} if attack.needs_gradients else {"steps": 0})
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


def _check_image_folder(command: options.Attack) -> None:
    """Images of an earlier run would pass for this one's, so even --overwrite does not mix them."""
    if command.save_images is None:
        return
    folder = command.save_images.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"--save-images needs a new or empty folder, and {folder} is not one")
    check_writable(folder / "image.png", overwrite=False)
