"""Layers on many ranks: tensor, sequence and expert parallelism, shared amaxes, and FSDP2's quantized weights."""
