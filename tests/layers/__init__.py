"""The layers, each against its framework's own."""
