"""Trains a tensor-parallel MLP in JAX, then runs a Torch module on the very same shards.

jtcoll run -n 2 examples/sharded_weights.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jtcoll

FEATURES, HIDDEN_PER_RANK, BATCH, STEPS = 16, 32, 64, 20
# Named and shaped as in the Torch module. Each rank holds some of the hidden units.
SPECS = {
    "up.weight": P("tp", None),
    "up.bias": P("tp"),
    "down.weight": P(None, "tp"),
    "down.bias": P(),
}


class Mlp(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up = torch.nn.Linear(FEATURES, hidden)
        self.down = torch.nn.Linear(hidden, FEATURES)

    def forward(self, x):
        return self.down(torch.relu(self.up(x)))


def mlp(params, x):
    hidden = jax.nn.relu(x @ params["up.weight"].T + params["up.bias"])
    return hidden @ params["down.weight"].T + params["down.bias"]


@jax.jit
def train_step(params, x):
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((mlp(p, x) - jnp.sin(x)) ** 2))(params)
    return jax.tree.map(lambda p, g: p - 0.5 * g, params, grads), loss


def main():
    group = jtcoll.init_from_jax()
    if group.size < 2:
        raise SystemExit("Sharding needs several processes: use jtcoll run -n 2.")
    jax.config.update("jax_default_matmul_precision", "highest")  # As in Torch.
    mesh = Mesh(np.array(jax.devices()), ("tp",))
    with torch.device("meta"):  # The module never has weights of its own.
        module = Mlp(HIDDEN_PER_RANK * group.size)

    random = np.random.default_rng(0)  # The same on every rank.

    def sharded_normal(shape, spec, scale):
        values = scale * random.standard_normal(tuple(shape), np.float32)
        return jax.make_array_from_callback(
            values.shape, NamedSharding(mesh, spec), lambda index: values[index]
        )

    params = {
        name: sharded_normal(p.shape, SPECS[name], 0.1) for name, p in module.named_parameters()
    }
    x = sharded_normal((BATCH, FEATURES), P(), 1.0)
    losses = []
    for _ in range(STEPS):
        params, loss = train_step(params, x)
        losses.append(float(loss))
    in_jax = jax.jit(mlp, out_shardings=NamedSharding(mesh, P()))(params, x).block_until_ready()

    module.load_state_dict(jtcoll.to_torch(params, copy=False), assign=True)
    with torch.no_grad():
        in_torch = module(jtcoll.to_torch(x)).full_tensor()

    np.testing.assert_allclose(in_torch.cpu(), np.asarray(in_jax), rtol=1e-5, atol=1e-5)
    if group.rank == 0:
        print(f"JAX's loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
        for name, weight in module.named_parameters():
            address = params[name].addressable_data(0).unsafe_buffer_pointer()
            memory = "shared" if weight.to_local().data_ptr() == address else "copied"
            print(f"{name}: {weight.placements}, {memory}")
        print("Torch's output equals JAX's")


if __name__ == "__main__":
    main()
