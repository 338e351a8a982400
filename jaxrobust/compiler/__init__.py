"""All that depends on JAX's version or on the CPU: traced code, and faster kernels for it."""

from jaxrobust.compiler.routing import Routed
from jaxrobust.compiler.tracing import Call, Node, Trace
