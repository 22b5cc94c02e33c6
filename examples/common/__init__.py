"""The model, the text and the training loop that the examples share."""
