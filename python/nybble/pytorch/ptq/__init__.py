"""Post-training quantization: `te.quantize_weights`, and the parts that `nybble quantize` shares with it."""
