"""Reading, caching, augmenting and sampling the training cases."""
