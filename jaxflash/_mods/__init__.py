"""Users' mask and score functions, and block masks."""
