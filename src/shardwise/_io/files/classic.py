"""How long a classic NetCDF file must be. The NetCDF library does not check, and reads zeros beyond a file's end.

No library tells where a variable's data start, so this reads the header, in versions 1, 2 and 5 of the format.
"""

import math
import os
from pathlib import Path
from typing import BinaryIO

_ITEMSIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}
"""By the number of a type."""


def is_classic(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"CDF"


def check_length(path: str | Path) -> None:
    """Raise if this classic file ends before its last value."""
    with open(path, "rb") as file:
        needed, size = _Header(file).end_of_data(), os.fstat(file.fileno()).st_size
    if size < needed:
        raise EOFError(f"it is truncated: it has {size:,} of the {needed:,} bytes that its header describes")


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        version = self.number(4) & 255
        self.count_bytes, self.offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def number(self, length: int = 0) -> int:
        length = length or self.count_bytes
        if len(found := self.file.read(length)) < length:
            raise EOFError("it is truncated within its header")
        return int.from_bytes(found, "big", signed=True)

    def skip_values(self, itemsize: int = 1) -> None:
        self.file.seek(_padded(self.number() * itemsize), os.SEEK_CUR)

    def entries(self) -> range:
        self.number(4)  # the kind of the list
        return range(self.number())

    def skip_attributes(self) -> None:
        for _ in self.entries():
            self.skip_values()  # the name
            self.skip_values(_ITEMSIZES[self.number(4)])

    def end_of_data(self) -> int:
        """The dim of length 0 is the unlimited one. A record holds one index of it, for all variables along it."""
        records, lengths = self.number(), []
        for _ in self.entries():
            self.skip_values()
            lengths.append(self.number())
        self.skip_attributes()
        ends, in_record = [0], []
        for _ in self.entries():
            self.skip_values()
            shape = [lengths[self.number()] for _ in range(self.number())]
            self.skip_attributes()
            size = math.prod(filter(None, shape)) * _ITEMSIZES[self.number(4)]
            self.number()  # that size again, unless it is too large for the field
            end = self.number(self.offset_bytes) + size
            if 0 in shape:
                in_record.append((end, size))
            else:
                ends.append(end)
        record = sum(_padded(size) if len(in_record) > 1 else size for _, size in in_record)
        return max(ends + [end + (records - 1) * record for end, _ in in_record if records > 0])


def _padded(size: int) -> int:
    return size + -size % 4
