"""A JSON tokenizer for kernels, which reads values without creating a Python object for each.

The input must be an object or an array whose syntax msgspec has validated, because no function
here checks the syntax or any bounds. Strings are unescaped in place.
"""

from enum import IntEnum

import numpy as np

from stream_rater.jit.array_types import ByteArray
from stream_rater.jit.decorators import inline_function

_QUOTE, _BACKSLASH, _SPACE, _COMMA, _COLON, _POINT, _MINUS, _ZERO, _NINE = b'"\\ ,:.-09'
_OPEN_BRACE, _CLOSE_BRACE, _OPEN_BRACKET, _CLOSE_BRACKET = b"{}[]"
_B, _E, _F, _N, _R, _T, _U = b"befnrtu"
_LOWERCASE_BIT = 0x20
_INVALID_BYTE = 1
"""Replaces each byte that is not UTF-8. JSON does not allow it unescaped."""
_INVALID_BYTE_BY_SURROGATE = dict.fromkeys(range(0xDC80, 0xDD00), _INVALID_BYTE)
_MAX_MANTISSA = 10**17
_MAX_EXPONENT = 10**8


class Token(IntEnum):
    """The type of a token. Commas and colons are skipped like whitespace."""

    STRING = 0
    INTEGER = 1
    BOOLEAN = 2
    FLOAT = 3
    NULL = 4
    INVALID_STRING = 5
    """A string that is not Unicode."""
    OBJECT_START = 6
    ARRAY_START = 7
    END = 8
    """The end of an object or an array."""


def prepare_input(data: bytearray) -> ByteArray:
    """Return `data` as the input of `read_token`. msgspec does not check a raw value's encoding."""
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            text = data.decode(errors="surrogateescape")
            data = bytearray(text.translate(_INVALID_BYTE_BY_SURROGATE), "utf-8")
    return np.frombuffer(data, np.uint8)


@inline_function
def read_token(data: ByteArray, position: int) -> tuple[Token, int, int, int]:
    """Return the next token's type, the start and stop of its text, and the position after it."""
    byte = _get_byte(data, position)
    while byte <= _SPACE or byte in (_COMMA, _COLON):
        position += 1
        byte = _get_byte(data, position)
    if byte == _QUOTE:
        return _read_string(data, position + 1)
    stop = position + 1
    if byte <= _NINE:
        token = Token.INTEGER
        while not _is_delimiter(_get_byte(data, stop)):
            if not _ZERO <= _get_byte(data, stop) <= _NINE:
                token = Token.FLOAT
            stop += 1
    elif byte == _OPEN_BRACE:
        token = Token.OBJECT_START
    elif byte == _OPEN_BRACKET:
        token = Token.ARRAY_START
    elif _is_delimiter(byte):
        token = Token.END
    else:
        token = Token.NULL if byte == _N else Token.BOOLEAN
        stop = position + (5 if byte == _F else 4)
    return token, position, stop, stop


@inline_function
def skip_contents(data: ByteArray, token: Token, position: int) -> int:
    """Return the position after the value that starts with `token`, which ends at `position`."""
    depth = int(token == Token.OBJECT_START or token == Token.ARRAY_START)
    is_in_string = False
    while depth:
        byte = _get_byte(data, position)
        position += 2 if byte == _BACKSLASH else 1
        if byte == _QUOTE:
            is_in_string = not is_in_string
        elif not is_in_string:
            # A bracket differs from its brace only in that bit.
            depth += byte | _LOWERCASE_BIT == _OPEN_BRACE
            depth -= byte | _LOWERCASE_BIT == _CLOSE_BRACE
    return position


@inline_function
def parse_number(data: ByteArray, token: Token, start: int, stop: int) -> float:
    """Return the value of a number, to about 15 digits, 0 or 1 for a boolean, or else NaN."""
    if token == Token.BOOLEAN:
        return 1.0 if _get_byte(data, start) == _T else 0.0
    if token != Token.INTEGER and token != Token.FLOAT:
        return np.nan
    mantissa, exponent, is_fraction = 0, 0, False
    for position in range(start, stop):
        byte = _get_byte(data, position)
        if byte | _LOWERCASE_BIT == _E:
            exponent += _parse_exponent(data, position + 1, stop)
            break
        if byte == _POINT:
            is_fraction = True
        elif byte >= _ZERO:
            exponent -= is_fraction
            if mantissa < _MAX_MANTISSA:
                mantissa = 10 * mantissa + byte - _ZERO
            else:
                exponent += 1
    value = float(mantissa)
    if mantissa and exponent:
        value = value * 10.0**exponent if exponent > 0 else value / 10.0**-exponent
    return -value if _get_byte(data, start) == _MINUS else value


@inline_function
def _parse_exponent(data: ByteArray, start: int, stop: int) -> int:
    exponent = 0
    for position in range(start, stop):
        byte = _get_byte(data, position)
        if byte >= _ZERO:
            exponent = min(10 * exponent + byte - _ZERO, _MAX_EXPONENT)
    return -exponent if _get_byte(data, start) == _MINUS else exponent


@inline_function
def _get_byte(data: ByteArray, position: int) -> int:
    # An unsigned index skips numba's check for negative indices.
    return np.int64(data[np.uint64(position)])  # type: ignore[return-value]


@inline_function
def _is_delimiter(byte: int) -> bool:
    return byte <= _SPACE or byte == _COMMA or byte | _LOWERCASE_BIT == _CLOSE_BRACE


@inline_function
def _read_string(data: ByteArray, start: int) -> tuple[Token, int, int, int]:
    token, position, stop = Token.STRING, start, start
    while _get_byte(data, position) != _QUOTE:
        byte = _get_byte(data, position)
        if byte == _BACKSLASH:
            code_point, position = _read_escape(data, position)
            if 0xD800 <= code_point <= 0xDFFF:
                token = Token.INVALID_STRING
            stop = _write_code_point(data, stop, code_point)
        else:
            if byte == _INVALID_BYTE:
                token = Token.INVALID_STRING
            data[np.uint64(stop)] = byte
            position, stop = position + 1, stop + 1
    return token, start, stop, position + 1


@inline_function
def _read_escape(data: ByteArray, position: int) -> tuple[int, int]:
    """Return the code point of the escape or surrogate pair at `position`, and its end."""
    letter = _get_byte(data, position + 1)
    if letter != _U:
        for escaped_letter, code_point in ((_B, 8), (_T, 9), (_N, 10), (_F, 12), (_R, 13)):
            if letter == escaped_letter:
                return code_point, position + 2
        return letter, position + 2
    unit, position = _parse_code_unit(data, position + 2), position + 6
    if (
        0xD800 <= unit < 0xDC00
        and _get_byte(data, position) == _BACKSLASH
        and _get_byte(data, position + 1) == _U
    ):
        low_unit = _parse_code_unit(data, position + 2)
        if 0xDC00 <= low_unit <= 0xDFFF:
            return 0x10000 + ((unit - 0xD800) << 10) + low_unit - 0xDC00, position + 6
    return unit, position


@inline_function
def _parse_code_unit(data: ByteArray, start: int) -> int:
    unit = 0
    for position in range(start, start + 4):
        byte = _get_byte(data, position)
        unit = 16 * unit + (byte & 0xF) + (9 if byte > _NINE else 0)
    return unit


@inline_function
def _write_code_point(data: ByteArray, position: int, code_point: int) -> int:
    """Write `code_point` at `position` as UTF-8 (RFC 3629), and return the position after it."""
    if code_point < 0x80:
        data[position] = code_point
        return position + 1
    length = 2 if code_point < 0x800 else 3 if code_point < 0x10000 else 4
    for index in range(length - 1, 0, -1):
        data[position + index] = 0x80 | code_point & 0x3F
        code_point >>= 6
    data[position] = (0xF00 >> length) & 0xFF | code_point
    return position + length
