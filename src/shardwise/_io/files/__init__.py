"""This package reads and writes stored arrays (.npy, NetCDF, HDF5 and Zarr), each rank its own piece.

A "box" is a tuple with a slice for each dim. A "chunk" is the block in which a format stores and compresses values. A
"slab" is a box of a few megabytes that cuts no chunk; all reads and writes go a slab at a time, which bounds their
memory. No format's library is imported until a file needs it.

- `reading` has `load` and `Lazy`, and `writing` has `save`.
- `formats` has what is particular to each file format.
- `cf_values` and `cf_coordinates` follow the CF conventions: packed and missing values, coordinates and times.
- `crash_safety` keeps a save that is cut short from leaving wrong values.
- `libraries` inspects the arrays of h5py, netCDF4, zarr, xarray, dask and scipy.
- `regions` has the arithmetic of regions, boxes, slabs and channels.
- `errors` makes one rank's failure an error on all ranks.
"""
