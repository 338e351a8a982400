"""The checkpoint format: one safetensors file with versioned JSON metadata."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jaxrobust.errors import InputError
from jaxrobust.nets import ARCHITECTURES
from jaxrobust.runtime.files import PathLike, read_metadata, write_atomically

FORMAT_VERSION = 3
_METADATA_KEY = "jaxrobust"

# Random streams are left out: training derives them from the seed and the step.
STORED = nnx.Not(nnx.RngState)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    metadata: dict[str, Any]

    def restore(self, section: str, like: Any) -> Any:
        """Fill the pytree `like` from a section, which must match it exactly."""
        wanted = _named_leaves(section, like)
        with safetensors.safe_open(self.path, "numpy") as file:
            stored = {name for name in file.keys() if name.startswith(f"{section}/")}  # noqa: SIM118
            if differing := sorted(stored ^ wanted.keys()):
                side = "has an extra" if differing[0] in stored else "lacks the"
                raise InputError(f"{self.path} does not fit: it {side} tensor {differing[0]}")
            tensors = [file.get_tensor(name) for name in wanted]
        for (name, leaf), tensor in zip(wanted.items(), tensors, strict=True):
            if tensor.shape != jnp.shape(leaf):
                raise InputError(
                    f"{self.path} does not fit: {name} has shape {tensor.shape}, "
                    f"not {jnp.shape(leaf)}"
                )
        return jax.tree.unflatten(jax.tree.structure(like), map(jnp.asarray, tensors))


def describe_architecture(net: nnx.Module) -> dict[str, Any] | None:
    """What rebuilds a built-in network; None for any other module, subclasses included."""
    for name, architecture in ARCHITECTURES.items():
        if type(net) is architecture:
            return {"name": name, "config": net.config}
    return None


def weights_of(net: nnx.Module) -> dict[Any, Any]:
    return nnx.to_pure_dict(nnx.state(net, STORED))


def with_weights(net: nnx.Module, weights: dict[Any, Any]) -> nnx.Module:
    """A copy of `net` that holds `weights`."""
    graph, stored, *streams = nnx.split(nnx.clone(net), STORED, ...)
    nnx.replace_by_pure_dict(stored, weights)
    return nnx.merge(graph, stored, *streams)


def write(
    path: PathLike, net: nnx.Module, run: Any = None, *, overwrite: bool, **sections: Any
) -> None:
    """`run` is JSON, and each further section a pytree of arrays."""
    leaves = _named_leaves("net", weights_of(net))
    for section, tree in sections.items():
        leaves |= _named_leaves(section, tree)
    # safetensors scrambles arrays that are not in C order.
    tensors = {name: np.asarray(leaf, order="C") for name, leaf in leaves.items()}
    architecture = describe_architecture(net)
    metadata = {"version": FORMAT_VERSION, "architecture": architecture, "training": run}
    content = safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(metadata)})
    write_atomically(path, content, overwrite=overwrite)


def open_checkpoint(path: PathLike) -> Checkpoint:
    path = Path(path).expanduser()
    return Checkpoint(path, read_metadata(path, _METADATA_KEY, FORMAT_VERSION, "checkpoint"))


def _named_leaves(section: str, tree: Any) -> dict[str, Any]:
    name_of = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {f"{section}/{name_of(path)}": leaf for path, leaf in jax.tree.leaves_with_path(tree)}
