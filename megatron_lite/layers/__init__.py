"""The layers that families of models are composed of."""
