"""Survivors of pyautoattack, `AutoAttack` and `audit` on the study's networks, in each norm.

The argument is the study's folder of models. Each eps leaves part of the images standing.
"""

import sys

from torch_nets import autoattack_survivors, from_checkpoint

import jaxrobust as jrb

CASES = {
    "fc-plain": (400, jrb.Linf(0.05), jrb.L2(0.8), jrb.L1(5)),
    "fc-robust": (400, jrb.Linf(0.17), jrb.L2(1.8), jrb.L1(8)),
    "cnn-plain": (300, jrb.Linf(0.11), jrb.L2(1.4), jrb.L1(8)),
    "cnn-robust": (300, jrb.Linf(0.22), jrb.L2(2.1), jrb.L1(12)),
}

for name in sys.argv[2:] or CASES:
    path, (count, *threats) = f"{sys.argv[1]}/{name}-0.safetensors", CASES[name]
    net = jrb.load_net(path)
    x, y = (part[:count] for part in jrb.load_data("mnist-sample"))
    for threat in threats:
        peer = autoattack_survivors(
            from_checkpoint(path), x, y, type(threat).__name__, float(threat.eps)
        )
        ours = (~jrb.run_attack(net, x, y, threat, jrb.attacks.AutoAttack()).success).sum()
        line = f"{name} {type(threat).__name__} {threat.eps:g}, of {count}: "
        line += f"pyautoattack {peer}, AutoAttack {ours}"
        # A thorough audit makes AutoAttack's runs with the same keys, so it cannot leave more.
        if ours > peer:
            line += (
                f", audit {jrb.audit(net, x, y, threat, effort='thorough').bracket[1] * count:.0f}"
            )
        print(line, flush=True)
