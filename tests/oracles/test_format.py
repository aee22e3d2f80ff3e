"""A second reader, written from docs/format.md, opens the frozen repository."""

import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import torch
import zstandard

STORE = Path(__file__).resolve().parents[2] / "golden/store"
TYPES = [torch.bfloat16, torch.float16, torch.float32]
MANTISSA = [7, 10, 23]


class Cursor:
    def __init__(self, data):
        self.rest = data

    def take(self, count):
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def unpack(self, layout):
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def section(self):
        return self.take(*self.unpack("I"))


def values(data, kind):
    return torch.frombuffer(bytearray(data), dtype=TYPES[kind])


def tiers(cursor, symbols, size):
    if not symbols:
        return list(cursor.take(size))
    masks = np.frombuffer(cursor.take(-(-size // 64) * 16), np.uint8)
    low, high = np.unpackbits(masks, bitorder="little").reshape(-1, 2, 64).transpose(1, 0, 2)
    codes = (low + 2 * high).flatten()[:size]
    deeper = iter(tiers(cursor, symbols[3:], int((codes == 3).sum())))
    return [next(deeper) if code == 3 else symbols[code] for code in codes]


class Reader:
    def __init__(self):
        self.entries, self.used = {}, set()
        for pack in (path.read_bytes() for path in (STORE / "packs").iterdir()):
            length, version, magic = struct.unpack("<II8s", pack[-16:])
            assert (version, magic) == (1, b"SCRUPACK")
            index = Cursor(pack[-48 - length : -48])
            while index.rest:
                name, offset, stored, size, _, count, has_sketch = index.unpack("32sQIIBBB")
                self.entries[name] = pack[offset : offset + stored], size, [index.take(32) for _ in range(count)]
                index.take(81 * has_sketch)

    def file(self, name):
        listed = self.block(bytes.fromhex(name)).removeprefix(b"scruple file 1\n")
        return b"".join(self.block(block) for block, _ in struct.iter_unpack("<32sI", listed))

    def block(self, name):
        encoded, size, bases = self.entries[name]
        return self.decode(encoded, size, [self.block(base) for base in bases])

    def decode(self, encoded, size, bases=()):
        codec, cursor = encoded[0], Cursor(encoded[1:])
        self.used.add(f"codec {codec}")
        if codec == 0:
            return cursor.rest
        if codec == 1:
            return zstandard.decompress(cursor.rest, size)
        if codec == 2:
            return bytes(tiers(cursor, cursor.take(3 * cursor.take(1)[0]), size))
        if codec == 3:
            (width,) = cursor.take(1)
            planes = [list(self.decode(cursor.section(), size // width)) for _ in range(width)]
            numbers = np.array(planes, np.uint8).T.copy().view(f"<u{width}")
            return (numbers >> 1 | numbers << (8 * width - 1)).tobytes()
        kind, flags = cursor.take(2)
        self.used |= {f"type {kind}", f"flags {flags}"}
        prediction = self.predict(cursor, kind, flags, bases)
        return self.correct(cursor, kind, prediction) if cursor.rest else prediction

    def predict(self, cursor, kind, flags, bases):
        types = [cursor.take(2) for _ in bases]
        if flags == 1 and types == [bytes([kind, kind])]:
            return bases[0]
        inputs = [values(base, one).to(TYPES[other]).float() for base, (one, other) in zip(bases, types, strict=True)]
        origin = inputs.pop(0) if flags & 1 else torch.zeros_like(inputs[0])
        factors = cursor.unpack(f"{len(inputs)}f")
        shares = cursor.unpack(f"{len(inputs)}f") if flags & 4 else [0.0] * len(inputs)
        scale, chosen = 1.0, torch.ones(len(inputs), len(origin), dtype=torch.bool)
        if flags & 2:
            (scale,), bits = cursor.unpack("f"), min(bits for bits in (1, 2, 4) if bits >= len(inputs))
            stream = np.frombuffer(self.decode(cursor.section(), bits * len(origin) // 8 + 8), np.uint8)
            chosen = torch.tensor(np.unpackbits(stream, bitorder="little")[: bits * len(origin)]).view(-1, bits).T == 1
        total, divisor = torch.full_like(origin, -0.0), torch.zeros_like(origin)
        for value, factor, share, counts in zip(inputs, factors, shares, chosen, strict=False):
            total = torch.where(counts, total + (value - origin) * factor, total)
            divisor += counts * share
        total = total / torch.where(divisor == 0, 1, divisor) * scale
        result = torch.where(total == 0, origin, total + origin) if flags & 1 else total
        return torch.where(result.isnan(), 0, result).to(TYPES[kind]).view(torch.uint8).numpy().tobytes()

    def correct(self, cursor, kind, prediction):
        self.used.add("residual")
        (floor, zeros), width = cursor.take(2), TYPES[kind].itemsize
        mantissa, sign = MANTISSA[kind] - zeros, 1 << (8 * width - 1)
        steps, cells = np.frombuffer(self.decode(cursor.section(), len(prediction) // width), np.int8), []
        for number, step in zip(np.frombuffer(prediction, f"<u{width}").tolist(), steps.tolist(), strict=True):
            magnitude = (number & ~sign) >> zeros
            exponent = min(max(magnitude >> mantissa, 1), floor)
            index = (magnitude - ((exponent - 1) << mantissa)) >> min(floor - exponent, 31)
            cells.append(0 if step == -128 else (-1 - index if number & sign else index) + step)
        listed = self.decode(cursor.section(), width * sum(cell in (0, -1) for cell in cells))
        verbatim, stream = iter(np.frombuffer(listed, f"<u{width}").tolist()), int.from_bytes(cursor.rest, "little")
        numbers = []
        for cell in cells:
            if index := max(cell, -1 - cell):
                free = min(mantissa - min(index.bit_length() - 1, mantissa), floor - 1)
                stream, low = divmod(stream, 1 << free)
                number = ((index << free) + ((floor - 1 - free) << mantissa) + low) << zeros
            else:
                number = next(verbatim)
            numbers.append(number | sign * (cell < 0))
        return np.array(numbers, f"<u{width}").tobytes()


def test_the_specification_is_enough_to_read_every_codec():
    reader = Reader()
    for record in (STORE / "records").rglob("*.json"):
        for file in json.loads(record.read_text())["result"]["artifact"]["files"]:
            assert hashlib.sha256(reader.file(file["id"])).hexdigest() == file["sha256"]
    kinds = {"codec": range(5), "type": range(3), "flags": (0, 1, 3, 7)}
    assert reader.used == {"residual"} | {f"{what} {number}" for what, numbers in kinds.items() for number in numbers}
