"""Training of the network that divides a lung into lobes."""
