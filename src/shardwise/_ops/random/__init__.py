"""This package has the random ops, whose values do not depend on how a tensor is split.

Each draw takes one key from torch's generator (`keys`). Every element's value is then a hash of that key and the
element's global index (`bits`), so each rank computes its own piece without communication. `draws` builds torch's
random ops from that.
"""
