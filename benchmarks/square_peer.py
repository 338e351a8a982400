"""On a checkpoint of FC: our Square beside pyautoattack's."""

import sys

from pyautoattack.square import SquareAttack
from torch_nets import from_checkpoint, to_tensors

import jaxrobust as jrb

net, (x, y) = jrb.load_net(sys.argv[1]), (part[:500] for part in jrb.load_data("mnist-sample"))
module, (images, labels) = from_checkpoint(sys.argv[1]), to_tensors(x, y)
for threat in jrb.Linf(0.1), jrb.L2(1.5), jrb.L1(10):
    name = type(threat).__name__
    peer = SquareAttack(module, name, 1000, float(threat.eps), seed=0, device="cpu")
    theirs = (module(peer.perturb(images.contiguous(), labels)).argmax(1) != labels).float().mean()
    ours = jrb.run_attack(net, x, y, threat, jrb.attacks.Square(1000)).success.mean()
    print(f"Square, {name} {threat.eps:g}, 1000 queries: {ours:.1%} against {theirs:.1%}")
