"""The store behind Torch's default process group."""

import torch.distributed as dist


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
