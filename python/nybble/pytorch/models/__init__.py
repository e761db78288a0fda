"""Other people's models: converting their layers, and packing their weights."""
