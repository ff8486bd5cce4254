"""Training of every model: data, networks, losses and loops. No other package imports torch."""
