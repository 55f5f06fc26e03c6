"""The type of a set of named arrays, such as one file of a snapshot holds."""

import numpy as np

Arrays = dict[str, np.ndarray]
