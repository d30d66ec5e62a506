"""One run that shows shardwise working on a GPU. It needs no install and no network: see docs/devices.md."""
