"""The differentiable functions behind the layers."""
