"""Train a small weather model on a NetCDF file, and write its forecast to Zarr. Each rank has a band of latitudes.

    pip install "shardwise[netcdf,zarr]"
    torchrun --standalone --nproc-per-node 2 weather.py [--input era5.nc --variables t2m u10 v10]

The variables need the dims (time, latitude, longitude), under any names, and no missing values. Without --input, the
script makes up a file of drifting waves, packed into int16 as ERA5's are.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import xarray
from torch import nn

import shardwise


class Pairs(torch.utils.data.Dataset):
    """The state at one time and at the next. The loader's workers read only their rank's latitudes."""

    def __init__(self, path: str, variables: list[str], times: int) -> None:
        self.path, self.variables, self.times = path, variables, times

    def __len__(self) -> int:
        return self.times - 1

    def __getitem__(self, step: int) -> list[shardwise.Lazy]:
        options = {"variable": self.variables, "dtype": torch.float32}
        return [shardwise.Lazy(self.path, region=time, **options) for time in (step, step + 1)]


class Forecaster(nn.Module):
    """It knows nothing of ranks."""

    def __init__(self, fields: int, width: int = 16) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(fields, width, 3), nn.Conv2d(width, fields, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        around = F.pad(F.pad(x, (2, 2, 0, 0), "circular"), (0, 0, 2, 2), "replicate")
        return x + self.last(F.gelu(self.first(around)))


def make_up(path: str) -> None:
    times = np.datetime64("2024-01-01T00", "ns") + np.arange(17) * np.timedelta64(6, "h")
    grid = xarray.Dataset(coords={"time": times, "lat": np.linspace(90, -90, 91), "lon": np.arange(0.0, 360, 2)})
    phase = 0.2 * xarray.DataArray(np.arange(len(times)), dims="time") + 0 * grid.lat + np.deg2rad(4 * grid.lon)
    belt = np.cos(np.deg2rad(grid.lat))
    fields = grid.assign(t2m=8 * np.sin(phase) * belt + 40 * belt + 255, u10=10 * np.cos(phase) * belt)
    packed = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32767}
    fields.to_netcdf(path, encoding={"t2m": packed | {"add_offset": 270.0}, "u10": packed})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input")
    parser.add_argument("--variables", nargs="+", default=["t2m", "u10"])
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
        dims, coords = file[args.variables[0]].dims, file.coords.to_dataset().load().coords
    time, latitude, _ = dims
    times = coords[time].values

    state = shardwise.load(path, latitude, variable=args.variables, region={time: -1}, dtype=torch.float32)[None]
    std, mean = torch.std_mean(state, (2, 3), keepdim=True)  # of the whole globe

    model = shardwise.split(Forecaster(len(args.variables)).to(mesh.device_type), dim=2)
    pairs = Pairs(path, args.variables, len(times))
    loader = shardwise.DataLoader(pairs, latitude, batch_size=2, shuffle=True, num_workers=1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(args.epochs):
        for now, later in loader:
            loss = F.mse_loss(model((now - mean) / std), (later - mean) / std)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    for step in range(args.steps):
        with torch.no_grad():
            state = model((state - mean) / std) * std + mean
        valid = {**coords, time: times[-1] + (step + 1) * (times[1] - times[0])}
        shardwise.save(args.output, state[0], variable=args.variables, dims=dims, coords=valid, region={time: step})
    if dist.get_rank() == 0:
        print(f"loss {loss:.4f}")
        print(xarray.open_zarr(args.output, chunks=None))


if __name__ == "__main__":
    main()
