"""The coefficients of Tsit5, as Diffrax has them."""

import diffrax
import numpy as np

_tableau = diffrax.Tsit5.tableau
STAGES = np.array([np.pad(row, (0, 6 - len(row))) for row in _tableau.a_lower], np.float32)
ERROR = np.array(_tableau.b_error, np.float32)
