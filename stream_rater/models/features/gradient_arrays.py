"""Arithmetic on the first `count` elements of gradient arrays, one SIMD vector at a time.

An array's length is a multiple of `LANE_COUNT`. Its elements from `count` to the next multiple are
processed too, so a gradient must be 0 there.
"""

import math

from stream_rater.jit.array_types import StructuredArray
from stream_rater.jit.decorators import inline_function
from stream_rater.jit.simd import (
    LANE_COUNT,
    compute_dot_product,
    create_basis_vector,
    load_vector,
    store_vector,
)


def compute_gradient_width(parameter_count: int) -> int:
    return math.ceil(parameter_count / LANE_COUNT) * LANE_COUNT


@inline_function
def fill_zeros(target: StructuredArray, count: int) -> None:
    for start in range(0, count, LANE_COUNT):
        store_vector(target[start:], create_basis_vector(0, 0.0))


@inline_function
def combine_arrays(
    target: StructuredArray,
    target_factor: float,
    source: StructuredArray,
    source_factor: float,
    count: int,
) -> None:
    """Set `target` to the sum of both arrays, each multiplied by its factor."""
    for start in range(0, count, LANE_COUNT):
        target_term = load_vector(target[start:]) * target_factor
        store_vector(target[start:], target_term + load_vector(source[start:]) * source_factor)


@inline_function
def add_scaled(target: StructuredArray, source: StructuredArray, factor: float, count: int) -> None:
    combine_arrays(target, 1.0, source, factor, count)


@inline_function
def sum_products(left: StructuredArray, right: StructuredArray, count: int) -> float:
    total = 0.0
    for start in range(0, count, LANE_COUNT):
        total += compute_dot_product(load_vector(left[start:]), load_vector(right[start:]))
    return total
