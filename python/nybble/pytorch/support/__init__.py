"""What the rest needs of PyTorch itself."""
