"""Trains a JAX model on batches from a Torch DataLoader, with each batch split among the ranks.

The losses are the same for any number of ranks that divides the batch:

    jtcoll run -n 2 examples/data_parallel.py
    jtcoll run -n 1 examples/data_parallel.py
"""

import multiprocessing

import jax
import jax.numpy as jnp
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import jtcoll

SAMPLES, BATCH, EPOCHS = 960, 48, 5
CLASSES, WIDTH, RATE = 3, 64, 0.3


class Spirals(Dataset):
    """Points on the arms of a spiral, each labelled with its arm."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        arm, radius = index % CLASSES, torch.tensor(index / SAMPLES)
        angle = 2 * torch.pi * arm / CLASSES + 4 * radius
        point = 2 * radius * torch.stack([angle.cos(), angle.sin()])
        return point, torch.tensor(arm, dtype=torch.int32)


def initial_parameters(key):
    first, second = jax.random.split(key)
    return {
        "hidden": jax.random.normal(first, (2, WIDTH)),
        "bias": jnp.linspace(-2, 2, WIDTH),
        "output": jax.random.normal(second, (WIDTH, CLASSES)) / WIDTH,
    }


def cross_entropy(params, points, labels):
    logits = jnp.tanh(points @ params["hidden"] + params["bias"]) @ params["output"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@jax.jit
def train_step(params, points, labels):
    own = jax.value_and_grad(cross_entropy)(params, points, labels)
    loss, grads = jtcoll.all_reduce(own, "mean")  # The whole pytree is one exchange.
    return jax.tree.map(lambda p, g: p - RATE * g, params, grads), loss


def main():
    group = jtcoll.init_from_jax()
    if BATCH % group.size:
        raise SystemExit(f"{group.size} ranks cannot share a batch of {BATCH} evenly.")
    dataset = Spirals()
    sampler = DistributedSampler(dataset)  # Torch's ranks are JAX's.
    # A process that runs JAX should not fork, so the workers come from a server.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax", "torch"])
    loader = DataLoader(
        dataset,
        BATCH // group.size,
        sampler=sampler,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context=context,
    )
    params = jtcoll.broadcast(initial_parameters(jax.random.key(group.rank)))

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        losses = []
        for batch in loader:
            points, labels = jax.device_put(jtcoll.to_jax(batch), jax.local_devices()[0])
            params, loss = train_step(params, points, labels)
            losses.append(float(loss))
        if group.rank == 0:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.6f}")


if __name__ == "__main__":
    main()
