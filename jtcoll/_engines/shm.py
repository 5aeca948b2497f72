"""The native engine: shared memory among the ranks of one host."""

import torch

from jtcoll._control.channel import Channel
from jtcoll._core.call import Call
from jtcoll._core.deadline import Deadline
from jtcoll._engines.interface import Blocks, Engine, Tensors
from jtcoll._engines.messages import Messages


class SharedMemoryEngine(Engine):
    """The channel owns the communicator, and aborts and closes it."""

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        seconds = deadline.seconds if deadline else None
        return self._channel.communicator.run(call, inputs, outputs, seconds)

    def exchange(self, sources: Blocks, targets: Blocks) -> None:
        for sent, received in zip(sources, targets, strict=True):
            self._channel.communicator.exchange_rows(sent, received)


def create(channel: Channel, messages: Messages, device: torch.device) -> Engine:
    return SharedMemoryEngine(channel, messages)
