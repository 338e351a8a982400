"""Save and load networks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flax import nnx

from jaxrobust.errors import InputError, refusing
from jaxrobust.models import Card, Model, Output, as_model, evaluation_view
from jaxrobust.nets import ARCHITECTURES
from jaxrobust.runtime import PathLike, checkpoints

_HUB = "hf:"
_BAD_CONFIG = KeyError, TypeError, ValueError, OverflowError
_PICKLES = ".pt", ".pth", ".pkl", ".pickle", ".joblib"
_OTHER_FRAMEWORKS = ".keras", ".h5", ".hdf5", ".pb", ".tflite"


def save_net(path: PathLike, net: nnx.Module, *, overwrite: bool = False) -> None:
    """Write an NNX module's weights, and its architecture if it is built in."""
    if not isinstance(net, nnx.Module):
        raise InputError(f"save_net takes an NNX module, got {type(net).__name__}")
    checkpoints.write(path, net, overwrite=overwrite)


def load_net(path: PathLike, like: nnx.Module | None = None) -> nnx.Module:
    """Load an NNX module in evaluation mode. For a module of your own, pass one as `like`."""
    checkpoint = checkpoints.open_checkpoint(path)
    if like is not None:
        weights = checkpoint.restore("net", checkpoints.weights_of(like))
        return evaluation_view(checkpoints.with_weights(like, weights))
    architecture = checkpoint.metadata.get("architecture")
    if architecture is None:
        raise InputError(f"{path} holds a custom network: use jaxrobust.load_net(path, like=net)")

    def build() -> nnx.Module:
        return ARCHITECTURES[architecture["name"]](**architecture["config"], rngs=nnx.Rngs(0))

    with refusing(f"{path} describes an unknown architecture:", *_BAD_CONFIG):
        # Only shapes at first, so that false metadata cannot make us allocate.
        outline = nnx.eval_shape(build)
    weights = checkpoint.restore("net", checkpoints.weights_of(outline))
    net: Any = checkpoints.with_weights(outline, weights)
    net.dropout.rngs = nnx.Rngs(0).dropout.fork()
    return evaluation_view(net)


def load_model(
    path: PathLike, *, channels_first: bool | None = None, output: Output = None
) -> Model:
    """Load a classifier from a file or from the Hugging Face hub, ready to attack.

    Args:
        path: A checkpoint of a built-in network, an .onnx file, or "hf:" and a repository.
        channels_first: An ONNX graph's own layout, if its operators and shape do not show it.
        output: Which of several outputs holds the logits, by name or position, if it is not plain.

    Returns:
        A model that takes channels-last data, whatever the file's layout.

    Examples:
        >>> import jaxrobust as jrb
        >>> from flax import nnx
        >>> jrb.save_net("net.safetensors", jrb.nets.FC(rngs=nnx.Rngs(0)))
        >>> x, y = jrb.load_data("mnist-sample")
        >>> jrb.predict(jrb.load_model("net.safetensors"), x).shape
        (2000, 10)
    """
    if is_on_hub(path):
        needs = 'models from the hub need the extra, as in pip install ".[hub]":'
        with refusing(needs, ModuleNotFoundError):
            from jaxrobust.io.hub import load_from_hub
        return load_from_hub(str(path).removeprefix(_HUB), output)
    path = Path(path).expanduser()
    if path.suffix.lower() in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which could run code: export the model to ONNX, or build the "
            "module in Python and pass that"
        )
    if path.suffix.lower() in _OTHER_FRAMEWORKS:
        raise InputError(
            f"{path} is in a format of Keras or TensorFlow, which is not read: export the model to "
            "ONNX, or load it in Python and pass a JAX function"
        )
    if path.suffix.lower() != ".onnx" or not path.is_file():
        model = as_model(load_net(path), output=output)
        return replace(model, card=Card(name=path.name))
    with refusing('ONNX needs the extra, as in pip install ".[onnx]":', ModuleNotFoundError):
        from jaxrobust.models.onnx.reader import load_onnx
    return load_onnx(path, channels_first, output)


def is_on_hub(source: PathLike) -> bool:
    return str(source).startswith(_HUB)
