"""Training of the lung networks: the 2D slice network and the 3D chest network."""
