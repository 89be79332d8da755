"""`result.hess_inv`: the solve's inverse Hessian approximation, as a SciPy `LinearOperator`."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from lbfgs_jax.backend import host
from lbfgs_jax.backend.memory import raise_if_out_of_memory
from lbfgs_jax.core.hessian.protocol import HessianApproximation, HessianState


class InverseHessian(LinearOperator):
    """The symmetric matrix H. Its products run on NumPy, with no compilation.

    Args:
        hessian: The update formula.
        hessian_state: Its final state, with NumPy leaves.
        size: The number of variables.
    """

    def __init__(
        self, hessian: HessianApproximation, hessian_state: HessianState, size: int
    ) -> None:
        super().__init__(np.dtype(np.float64), (size, size))
        self._hessian, self._hessian_state = hessian, hessian_state

    def todense(self) -> np.ndarray:
        """Return the n × n matrix.

        Raises:
            MemoryError: If the matrix does not fit in memory.
        """
        size = self.shape[0]
        description = f"A dense {size:,} × {size:,} matrix"
        raise_if_out_of_memory(description, 3 * 8 * size**2, "Use hess_inv @ v instead.")
        return self.matmat(np.eye(size))

    def _matvec(self, v: np.ndarray) -> np.ndarray:
        with host.use_numpy():
            operand: Any = np.asarray(v, np.float64).ravel()
            return np.asarray(self._hessian.apply_inverse(self._hessian_state, (operand,))[0])

    def _adjoint(self) -> InverseHessian:
        return self
