"""Training of the label-free twin, a CycleGAN. Only `validation` reads a lesion mask."""
