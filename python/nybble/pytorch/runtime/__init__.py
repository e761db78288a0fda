"""`te.autocast`, and what layers remember between calls."""
