"""Compiler options for the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def tuned_jit(
    fn: Callable[..., T],
    static_argnums: Any,
    *,
    compile_quickly: bool = False,
    runs_once: bool = False,
) -> Callable[..., T]:
    """`jax.jit` for an outermost call, with compiler options that affect no other code.

    They concern jax 0.10 on a CPU. There YNNPACK's convolutions take up to three times as long as
    Eigen's, and the older fusion emitters compile twice as fast but slow a training step down.
    Code that `runs_once`, on a few examples, is not worth optimising at all.
    """

    @cache
    def jitted() -> Callable[..., T]:
        options: dict[str, Any] = {}
        if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
            options["xla_cpu_experimental_ynn_fusion_type"] = ""
            options["xla_cpu_use_fusion_emitters"] = not (compile_quickly or runs_once)
            if runs_once:
                options["xla_backend_optimization_level"] = 0
        return jax.jit(fn, static_argnums=static_argnums, compiler_options=options)

    return lambda *arguments: jitted()(*arguments)
