"""The torch modules. Their layer attributes are the keys of stored weights: do not rename them."""
