"""The chest phantom and synthetic disease, for the demo, the tests and training.

The numeric arguments of each random draw are the parameters of its distribution. The output for a
seed depends on the order of the draws, including their order within an expression.
"""
