"""What test_sharding.py runs twice: each process loads its own rows, and prints the fits of all."""

import functools
import sys

import jax
import jaxlib._jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import likelihax as lhx

if __name__ == "__main__":
    address, number = sys.argv[1], int(sys.argv[2])
    # Gloo would listen wherever the host's name points, and JAX has no setting for that.
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(
        jaxlib._jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    by_row = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    with np.load(f"{number}.npz") as own:
        X, y = (jax.make_array_from_process_local_data(by_row, own[name]) for name in "Xy")
    fits = [lhx.fit(model, None, (X, y)) for model in (lhx.Logistic(), lhx.GDA())]
    means = lhx.fit_batch(lhx.Gaussian(), None, X, stderr=False).params.mean
    results = [(fit.params, fit.stderr, fit.loglik, fit.status) for fit in fits], means
    print(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(results)]).tolist())
