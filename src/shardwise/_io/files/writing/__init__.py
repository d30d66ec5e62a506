"""This package writes a split tensor as one stored array.

`save` chooses the route by the target: a new .npy file, an open array, or variables in a NetCDF, HDF5 or Zarr path.
`operands` checks and describes the tensor and the target. `datasets` leads the ranks through a save of variables, for
which `changes` works out what the file needs. On every route, `values` then moves and writes the values. The checks
come before the first write, so a save that is refused has changed nothing.
"""
