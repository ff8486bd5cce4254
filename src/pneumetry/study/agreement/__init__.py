"""`pneumetry agreement`: how well readers agree with the model, and with each other."""
