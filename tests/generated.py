"""Generated spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
simple_spaces = st.one_of(
    st.builds(
        lambda low, span, shape, dtype: spaces.Box(low, low + span, shape, dtype),
        st.integers(-50, 50),
        st.integers(1, 50),
        shapes,
        st.sampled_from([np.float32, np.float64, np.int32]),
    ),
    st.builds(
        spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3), dtype=st.sampled_from([np.int64, np.int32])
    ),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.lists(st.integers(1, 4), min_size=1, max_size=3).map(lambda n: spaces.MultiDiscrete(n, start=[-1] * len(n))),
)
nested_spaces = st.recursive(
    simple_spaces,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zyx"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)
