"""The models, the text, the training loop and the sampler behind the examples."""
