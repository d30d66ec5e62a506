"""This package reads each rank's piece of a stored array.

`opening` turns a `Lazy` into open arrays, and refuses files that are incomplete. `reader` reads one rank's piece of
them. Neither communicates, so a loader's worker can use both. `load` adds the ranks' agreement on shape and dtype.
"""
