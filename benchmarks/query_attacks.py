"""On a checkpoint of FC: Model Mimic against Square, and our Square beside pyautoattack's."""

import sys
import time
from functools import partial

from pyautoattack.square import SquareAttack
from torch_nets import from_checkpoint, to_tensors

import jaxrobust as jrb

net, threat = jrb.load_net(sys.argv[1]), jrb.Linf(0.1)
x, y = (part[:500] for part in jrb.load_data("mnist-sample"))
holdout = jrb.load_data("mnist-sample", "train")[0][:300]
problem = partial(jrb.predict, jrb.as_model(net)), x[:100], y[:100], threat

for budget, seed in (100, 0), (100, 1), (100, 2), (1000, 0):
    start = time.perf_counter()
    mimic = jrb.model_mimic(*problem, holdout, budget, seed)
    seconds = time.perf_counter() - start
    square = jrb.blackbox.square_attack(*problem, budget + 3, seed)
    print(
        f"{budget} queries, seed {seed}: Mimic fools {mimic.fooled_rate:.0%} in {seconds:.0f} s "
        f"(transferred {mimic.transferred_rate:.0%}), Square {square.fooled_rate:.0%}"
    )
print(f"White-box PGD: {jrb.run_attack(net, *problem[1:]).success[mimic.attacked].mean():.0%}")

module, (images, labels) = from_checkpoint(sys.argv[1]), to_tensors(x, y)
for threat in jrb.Linf(0.1), jrb.L2(1.5), jrb.L1(10):
    name = type(threat).__name__
    peer = SquareAttack(module, name, 1000, float(threat.eps), seed=0, device="cpu")
    theirs = (module(peer.perturb(images.contiguous(), labels)).argmax(1) != labels).float().mean()
    ours = jrb.run_attack(net, x, y, threat, jrb.attacks.Square(1000)).success.mean()
    print(f"Square, {name} {threat.eps:g}, 1000 queries: {ours:.1%} against {theirs:.1%}")
