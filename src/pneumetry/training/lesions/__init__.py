"""Training of the lesion networks: their patch sampler, and the ensemble."""
