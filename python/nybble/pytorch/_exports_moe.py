"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.quantized_weight import QuantizedTensor, fp8_model_init, quantized_model_init

__all__ = ["QuantizedTensor", "fp8_model_init", "quantized_model_init"]
