"""Segmentation of the lungs, pleural effusion and pneumothorax, and the optional lung repair."""
