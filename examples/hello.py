"""A tour of jtcoll on two processes: jtcoll run -n 2 examples/hello.py"""

import jax
import jax.numpy as jnp
import torch

import jtcoll

group = jtcoll.init_from_jax()
print(f"JAX process {jax.process_index()} is Torch rank {torch.distributed.get_rank()}")

# One buffer, two frameworks. It is on the CPU, since NCCL would need a GPU for each process.
array = jnp.full(4, group.rank + 1.0, device=jax.local_devices(backend="cpu")[0])
tensor = jtcoll.to_torch(array, copy=False)
print("shared with no copy:", tensor.data_ptr() == array.unsafe_buffer_pointer())

# Collectives take either kind, and work inside jit.
print("all_reduce on Torch:", jtcoll.all_reduce(tensor).tolist())
print("all_gather in jit:", jax.jit(jtcoll.all_gather)(array[:2]).tolist())

# Write into the next rank's memory, and tell it so with a remote semaphore.
inbox = jtcoll.symmetric_empty(4, torch.float32)
delivered = jtcoll.Semaphore()
neighbour = (group.rank + 1) % group.size
jtcoll.peer_view(inbox, neighbour).copy_(tensor)
delivered.signal(neighbour)
delivered.wait()
print("received through the semaphore:", inbox.tolist())

jtcoll.shutdown()
