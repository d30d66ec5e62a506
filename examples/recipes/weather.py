"""Train a spherical neural operator on a NetCDF file, and write its forecast to Zarr. The ranks split the latitudes.

    pip install "shardwise[netcdf,zarr]" torch-harmonics
    torchrun --standalone --nproc-per-node 2 weather.py [--input era5.nc --variables t2m u10 v10 z t]

The model is torch-harmonics' own LSNO, unmodified. The variables need the dims (time, latitude, longitude) or
(time, level, latitude, longitude), under any names, evenly spaced latitudes from pole to pole, and no missing values.
Without --input, the script makes up a file of drifting waves, partly packed into int16 as ERA5's are.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import xarray
from torch_harmonics.examples.models import LocalSphericalNeuralOperator

import shardwise

DESCRIPTIONS = "units", "long_name", "standard_name"


class Pairs(torch.utils.data.Dataset):
    """The state at one time and at the next. The loader's workers read only their rank's latitudes."""

    def __init__(self, path: str, variables: list[str], times: int) -> None:
        self.path, self.variables, self.times = path, variables, times

    def __len__(self) -> int:
        return self.times - 1

    def __getitem__(self, step: int) -> list[shardwise.Lazy]:
        options = {"variable": self.variables, "dtype": torch.float32}
        return [shardwise.Lazy(self.path, region=time, **options) for time in (step, step + 1)]


def make_up(path: str) -> None:
    times = np.datetime64("2024-01-01T00", "ns") + np.arange(17) * np.timedelta64(6, "h")
    grid = xarray.Dataset(
        coords={
            "time": times,
            "level": ("level", [850, 500, 250], {"units": "hPa"}),
            "lat": ("lat", np.linspace(90, -90, 91), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(0.0, 360, 2), {"units": "degrees_east"}),
        }
    )
    phase = 0.2 * xarray.DataArray(np.arange(len(times)), dims="time") + 0 * grid.lat + np.deg2rad(4 * grid.lon)
    belt = np.cos(np.deg2rad(grid.lat))
    t2m, u10 = 8 * np.sin(phase) * belt + 40 * belt + 255, 10 * np.cos(phase) * belt
    z = (250 * t2m * np.log(1000 / grid.level)).transpose("time", "level", "lat", "lon")
    fields = grid.assign(
        t2m=t2m.assign_attrs(units="K"), u10=u10.assign_attrs(units="m s-1"), z=z.assign_attrs(units="m2 s-2")
    )
    packed = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32767}
    fields.to_netcdf(path, encoding={"t2m": packed | {"add_offset": 270.0}, "u10": packed})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input")
    parser.add_argument("--variables", nargs="+", default=["t2m", "u10", "z"])
    parser.add_argument("--output", default="forecast.zarr")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="of the forecast")
    args = parser.parse_args()

    torch.manual_seed(0)
    mesh = shardwise.init()
    path = args.input or "waves.nc"
    if not args.input and dist.get_rank() == 0:
        make_up(path)
    dist.barrier()
    with xarray.open_dataset(path) as file:
        coords = file[args.variables].coords.to_dataset().load().coords
        dims = {name: file[name].dims for name in args.variables}
        attrs = {name: {k: v for k, v in file[name].attrs.items() if k in DESCRIPTIONS} for name in args.variables}
    time, *_, latitude, _ = dims[args.variables[0]]
    times = coords[time].values

    # A surface variable gives one channel, and any other one for each level.
    state = shardwise.load(path, latitude, variable=args.variables, region={time: -1}, dtype=torch.float32)
    std, mean = torch.std_mean(state, (-2, -1), keepdim=True)  # of the whole globe
    std, grid = std.clamp(min=1e-12), state.shape[-2:]

    def normalized(x: torch.Tensor) -> torch.Tensor:
        return ((x - mean) / std).flatten(1, -3)  # if all variables have levels, those are a dim of their own

    channels = {"in_chans": std.numel(), "out_chans": std.numel()}
    sizes = {"embed_dim": 8, "num_layers": 2, "scale_factor": 2}
    model = LocalSphericalNeuralOperator(tuple(grid), residual_prediction=True, **channels, **sizes)
    model = shardwise.split(model.to(mesh.device_type), dim=2)
    pairs = Pairs(path, args.variables, len(times))
    loader = shardwise.DataLoader(pairs, latitude, batch_size=2, shuffle=True, num_workers=1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(args.epochs):
        for now, later in loader:
            loss = F.mse_loss(model(normalized(now)), normalized(later))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    for step in range(args.steps):
        with torch.no_grad():
            state = model(normalized(state[None])).reshape(state.shape) * std + mean
        valid = {**coords, time: times[-1] + (step + 1) * (times[1] - times[0])}
        shardwise.save(
            args.output, state, variable=args.variables, dims=dims, coords=valid, attrs=attrs, region={time: step}
        )
    if dist.get_rank() == 0:
        print(f"loss {loss:.4f}")
        print(xarray.open_zarr(args.output, chunks=None))


if __name__ == "__main__":
    main()
