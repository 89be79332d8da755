"""A maximum-entropy classifier with an L2 penalty, and its L1 path, compared with scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import lbfgs_jax as lj

jax.config.update("jax_enable_x64", True)


def loss(params, features, labels, l2):
    logits = features @ params["weights"] + params["bias"]
    cross_entropies = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.sum(cross_entropies) + l2 / 2 * jnp.sum(params["weights"] ** 2)


def compare_weights(penalty, result, reference):
    weights, expected = result.x["weights"], reference.coef_.T
    max_difference = np.max(np.abs(weights - expected))
    print(f"{penalty:12}{np.count_nonzero(weights):8}{result.nfev:13}{max_difference:16.0e}")
    np.testing.assert_allclose(weights, expected, atol=1e-4)
    np.testing.assert_array_equal(weights == 0, expected == 0)


def main():
    features, labels = load_wine(return_X_y=True)
    features = scale(features)
    x0 = {"weights": jnp.zeros((13, 3)), "bias": jnp.zeros(3)}
    print(f"{'penalty':12}{'nonzero':>8}{'evaluations':>13}{'max difference':>16}")

    result = lj.minimize(loss, x0, (features, labels, 1.0))
    reference = LogisticRegression(solver="newton-cg", tol=1e-12).fit(features, labels)
    compare_weights("L2 = 1", result, reference)

    # Each solve reuses the previous solution and Hessian. A new L1 weight does not recompile.
    result = None
    for weight in np.geomspace(60, 1, 7):
        l1 = {"weights": weight, "bias": 0.0}
        result = lj.minimize(loss, x0, (features, labels, 0.0), l1=l1, warm_start=result)
        x0 = result.x
        options = {"solver": "saga", "tol": 1e-9, "max_iter": 100_000, "random_state": 0}
        reference = LogisticRegression(l1_ratio=1, **options).fit(features, labels, 1 / weight)
        compare_weights(f"L1 = {weight:.3g}", result, reference)


if __name__ == "__main__":
    main()
