"""From a module to a `Model`, through PyTorch's exporter and the ONNX reader."""

import ast
import contextlib
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxscript.optimizer
import torch

from jaxrobust.errors import InputError, first_line
from jaxrobust.models.deferred import deferred
from jaxrobust.models.model import Card, Model
from jaxrobust.models.onnx.operators import OPERATORS
from jaxrobust.models.onnx.reader import Reading, name_of
from jaxrobust.models.outputs import Output
from jaxrobust.models.pytorch.modules import Snapshot
from jaxrobust.models.pytorch.resizing import ExactResize

_INSTEAD = "model_mimic needs no export: it attacks the module through its answers alone"


def from_module(module: torch.nn.Module, output: Output) -> Model:
    snapshot = Snapshot(module, output).for_export()
    card = Card(channels_first=True, name=type(module).__name__, source=snapshot.answer)
    return deferred(partial(_read, snapshot), card)


def _read(snapshot: Snapshot, x: np.ndarray) -> Model:
    expected = _answer(snapshot, x)
    with _quietly():
        # The check has a row more than the export, and so shows a dependence on the batch.
        proto = _exported(snapshot, torch.tensor(x[:2]))
    for node in proto.graph.node:
        if name_of(node) not in OPERATORS:
            raise _failure(_layer_of(snapshot, node), f"ONNX's {name_of(node)} is not supported")
    try:
        reading = Reading("the PyTorch module", proto, channels_first=False)
        # onnxruntime has few kernels for float64.
        return reading.model_for(x, expected, with_onnxruntime=not snapshot.has_doubles)
    except InputError as error:
        raise InputError(f"{error}. {_INSTEAD}") from error


def _answer(snapshot: Snapshot, x: np.ndarray) -> np.ndarray:
    try:
        answer, again = snapshot.answer(x), snapshot.answer(x)
    except InputError:
        raise
    except Exception as error:  # The user's module may raise anything.
        looks_last = x.ndim == 4 and x.shape[-1] in (1, 3) and x.shape[1] > 4
        hint = "; PyTorch takes channels first, as in x.transpose(0, 3, 1, 2)" * looks_last
        raise InputError(
            f"the PyTorch module fails on examples of shape {x.shape[1:]}, in "
            f"{snapshot.layer_that_raised(error)}: {first_line(error)}{hint}"
        ) from error
    if answer.dtype.kind not in "biuf":
        raise InputError("the PyTorch module returns no tensor of logits")
    if not np.array_equal(answer, again, equal_nan=True):
        raise InputError(
            "the PyTorch module's output varies between calls, even in evaluation mode: turn off "
            "its noise, and give functional dropout training=self.training"
        )
    with contextlib.suppress(
        RuntimeError, IndexError, ValueError
    ):  # Some fail on a single example.
        again = snapshot.answer(x[:1])
    first, alone = (np.ravel(values)[: answer.size // len(x)] for values in (answer, again))
    if not np.allclose(alone, first, 0, 1e-3 * np.abs(answer).max() + 1e-6, equal_nan=True):
        raise InputError(
            "the PyTorch module's output for an example varies with the rest of the batch: turn "
            "off batch statistics, and any branch on the batch's size"
        )
    return answer


def _exported(snapshot: Snapshot, x: torch.Tensor) -> Any:
    """`torch.export` refuses a branch on the input's values, where a trace would keep one side."""
    try:
        any_batch = ({0: torch.export.Dim.AUTO},)
        with ExactResize():
            program = torch.export.export(snapshot, (x,), dynamic_shapes=any_batch, strict=False)
    except Exception as error:  # Its errors share no narrower base.
        raise _failure(snapshot.layer_that_raised(error), _cause(error)) from error
    try:
        # Its own optimiser takes a constant that is nearly 0 or 1 for exactly that.
        exported = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
        onnxscript.optimizer.inline(exported.model)
        onnxscript.optimizer.fold_constants(exported.model, onnx_shape_inference=True)
        onnxscript.optimizer.remove_unused_nodes(exported.model)
        proto = exported.model_proto
    except Exception as error:
        raise _failure(_untranslated_layer(snapshot, error), _cause(error)) from error
    # `len(x)`, or a branch on it, ties the graph to its batch size, yet the input may stay open.
    limits = list(program.range_constraints.values())
    if not limits or any(limit.upper < sys.maxsize for limit in limits):
        proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(x)
    return proto


def _failure(layer: str, cause: str) -> InputError:
    return InputError(f"the PyTorch module cannot be exported, at {layer}: {cause}. {_INSTEAD}")


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _cause(error: BaseException) -> str:
    error = _causes(error)[-1]
    if "DataDependent" in type(error).__name__:
        return "its control flow or shapes depend on the input's values"
    return first_line(error).rstrip(".")


def _untranslated_layer(snapshot: Snapshot, error: BaseException) -> str:
    """The exporter's message names only the operation, whose node knows its layer."""
    frames = (frame for one in _causes(error) for frame, _ in traceback.walk_tb(one.__traceback__))
    nodes = [node for f in frames if isinstance(node := f.f_locals.get("node"), torch.fx.Node)]
    layers = list(nodes[-1].meta.get("nn_module_stack", {}).values()) if nodes else []
    return snapshot.layer_named(layers[-1][0] if layers else "")


def _layer_of(snapshot: Snapshot, node: Any) -> str:
    notes = {entry.key: entry.value for entry in node.metadata_props}
    *layers, _ = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "['']"))
    return snapshot.layer_named(layers[-1] if layers else "")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter writes of its own affairs, and on failure prints the whole graph."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
