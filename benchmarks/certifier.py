"""On a checkpoint of the CNN: the certifier's throughput, memory, and sequential savings."""

import resource
import subprocess
import sys

import jax
import numpy as np
from timing import alternate

import jaxrobust as jrb

model, rotation = jrb.load_model(sys.argv[1]), jrb.transforms.Rotation(20)
x, y = (part[:200] for part in jrb.load_data("mnist-sample"))

if len(sys.argv) > 2:
    jrb.certify.monte_carlo(model, x[:1], rotation, int(sys.argv[2]))
    print(
        f"{sys.argv[2]} samples: peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB"
    )
    sys.exit()

for samples in "100000", "1000000":
    subprocess.run([sys.executable, *sys.argv, samples], check=True)

count, forward = 4 * 6000, jax.jit(jrb.Model.__call__)
many = np.resize(x, (count, *x.shape[1:]))
contenders = {
    "certifier": lambda: jrb.certify.monte_carlo(model, x[:4], rotation, 6000),
    "forward, predict": lambda: jrb.predict(model, many),
    "forward, bare jit": lambda: [np.asarray(forward(model, b)) for b in np.split(many, 100)],
}
alternate(contenders, rounds=1)
for name, seconds in alternate(contenders, rounds=5).items():
    print(f"{name}: {count / seconds:,.0f} images a second")

tested = jrb.certify.sequential(model, x, rotation, 0.01)
print(
    f"sequential: {tested.forward_passes / len(x):.0f} forward passes an image, "
    f"{6000 * len(x) / tested.forward_passes:.1f} times fewer than 6,000; {tested.certified.sum()} "
    f"certified, {tested.refuted.sum()} refuted, {tested.undecided.sum()} undecided"
)
