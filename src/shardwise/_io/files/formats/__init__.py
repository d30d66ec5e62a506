"""This package has what is particular to each file format.

`npy` reads and writes boxes of a .npy file. The other formats hold named variables, which their own libraries read. To
create and extend such variables, `save` uses the interface `DatasetFile` in `base`, which `netcdf` and `hdf5_zarr`
implement.
"""
