"""The structs in a kernel's argument. One list of fields gives both their C++ and their bytes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cwise._compiler.cuda.scalars import C_TYPES

WORD_BYTES = 8
_BYTES_OF_NUMBERS = {"unsigned short": 2, "unsigned": 4}


@dataclasses.dataclass(eq=False)
class Buffer:
    """An operand or result of the call. The handler checks its size."""

    dtype: np.dtype
    shape: Any  # None for a vector of any length.


class Address(NamedTuple):
    buffer: Buffer
    offset: int = 0  # In bytes.


class Count(NamedTuple):
    """The number of a buffer's elements, which the handler fills in."""

    buffer: Buffer


class Field(NamedTuple):
    type: str
    name: str
    value: int | Address | Count


Record = Sequence[Field]


class Encoded(NamedTuple):
    words: list[int]
    patches: list[Address | Count | None]  # What the handler adds to each word.


def pointer(name: str, buffer: Buffer, element: int = 0, is_const: bool = True) -> Field:
    target = f"{'const ' * is_const}{C_TYPES[buffer.dtype]}"
    return Field(f"{target}*", name, Address(buffer, element * buffer.dtype.itemsize))


def declare(name: str, record: Record) -> str:
    fields = "".join(f"  {field.type} {field.name};\n" for field in _widest_first(record))
    return f"struct alignas({WORD_BYTES}) {name} {{\n{fields}}};\n"


def encode(record: Record) -> Encoded:
    encoded, used = Encoded([], []), 0
    for field in _widest_first(record):
        if used % WORD_BYTES == 0:
            encoded.words.append(0)
            encoded.patches.append(None)
        if isinstance(field.value, int):
            assert 0 <= field.value < 256 ** _bytes_of(field), field
            encoded.words[-1] |= field.value << 8 * (used % WORD_BYTES)
        else:
            encoded.words[-1] = field.value.offset if isinstance(field.value, Address) else 0
            encoded.patches[-1] = field.value
        used += _bytes_of(field)
    return encoded


def _widest_first(record: Record) -> list[Field]:
    """Sorts the fields so that C++ puts no padding between them."""
    return sorted(record, key=_bytes_of, reverse=True)


def _bytes_of(field: Field) -> int:
    return _BYTES_OF_NUMBERS.get(field.type, WORD_BYTES)
