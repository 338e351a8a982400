"""All that depends on JAX's version or on the CPU: traced code, and faster kernels for it."""
