"""Operations on NumPy arrays with a structured dtype."""

from collections.abc import Sequence

import numpy as np

from stream_rater.jit.array_types import StructuredArray


def concatenate_structured_arrays(arrays: Sequence[StructuredArray]) -> StructuredArray:
    """Concatenate `arrays` as bytes, because NumPy would match and copy each field separately."""
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)
