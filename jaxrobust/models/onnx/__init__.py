"""Read an ONNX classifier as a differentiable JAX model."""
