"""The demo, which trains a space-time transformer on two ranks and compares each loss with one process's.

`field` reads the data. `model` is the transformer, which moves an uneven split between time and space so that each
attention sees its own dim whole. `train` is the loop that both runs share, and `run` starts them and compares them.
"""
