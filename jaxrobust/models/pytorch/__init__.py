"""PyTorch modules. Only a program that has one imports this, so PyTorch stays optional."""
