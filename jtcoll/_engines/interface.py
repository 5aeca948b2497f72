"""What a group asks of an engine."""

from collections.abc import Callable, Sequence

import torch

from jtcoll._control.channel import Channel
from jtcoll._core import tensors
from jtcoll._core.call import Call, Fused
from jtcoll._core.deadline import Deadline
from jtcoll._core.work import Work
from jtcoll._engines import tags
from jtcoll._engines.messages import Messages, Parcels
from jtcoll.errors import JtcollError

Tensors = Sequence[torch.Tensor]
Blocks = Sequence[Tensors]  # For each leaf, a block for each rank.
Launch = Callable[[torch.Tensor, torch.Tensor], None]  # Takes an input and its output.


class Engine:
    """Moves the data of one channel, on one device. Constructing one is collective.

    A `deadline` of None means the channel's timeout. Either limits each wait for a peer, so a long
    message that keeps moving never reaches it.

    Attributes:
        compares_calls: Whether ranks that make different calls get `MismatchError`.
    """

    compares_calls = True

    def __init__(self, channel: Channel, messages: Messages) -> None:
        self._channel, self._messages = channel, messages

    def run(self, call: Call, inputs: Tensors, outputs: Tensors, deadline: Deadline | None) -> str:
        """Writes each input's result to its output, as one exchange. A barrier has no tensors.

        The arguments are valid: plain tensors with no gradient and no lazy sign or conjugation,
        outputs of the right shape and dtype, and an op that suits the dtype. Strides are
        arbitrary, tensors may be empty or 0-d, and an output may overlap any input.

        When it returns, the results are written, or queued on the current stream.

        Returns:
            The name of the algorithm that ran, for the log.
        """
        raise NotImplementedError

    def launch_for(self, call: Call, x: torch.Tensor, out: torch.Tensor) -> Launch | None:
        """Returns what does the work of `run` for calls like this one, with no choices to make.

        `run` has just made this call. Those like it have contiguous tensors of the same dtype and
        shapes, which are apart if these are, and otherwise the same memory. One rank may use the
        result while another uses `run`. None means that they too must come through `run`.
        """
        return None

    def run_fused(self, fused: Fused, inputs: Tensors, eps: float) -> list[torch.Tensor] | None:
        """Returns a fused call's results, or None, with nothing sent, if no kernel fits."""
        return None

    def transfer(
        self, sends: Parcels, receives: Parcels, tag: int, deadline: Deadline | None
    ) -> Work:
        """Starts messages. Those from one rank to another with one tag arrive in order.

        Only the ranks that it names take part. By default the messages go through the host.
        """
        return self._messages.transfer(sends, receives, tag, deadline)

    def exchange(self, sources: Blocks, targets: Blocks) -> None:
        """Sends `sources[i][r]` to rank r, and writes what rank r sends into `targets[i][r]`.

        Every rank calls it, and they have agreed on the sizes. The blocks are contiguous.
        """
        rank = self._channel.rank
        sends, receives = (
            [
                (peer, block)
                for leaf in each
                for peer, block in enumerate(leaf)
                if peer != rank and block.numel()
            ]
            for each in (sources, targets)
        )
        work = self.transfer(sends, receives, tags.EXCHANGE, None)
        for source, target in zip(sources, targets, strict=True):
            tensors.copy(target[rank], source[rank])
        work.wait()

    def abort(self) -> None:
        """Stops what is in flight, once the group has a fault. Any thread may call it."""
        self.close()

    def close(self) -> None:
        """Frees the engine without waiting for other ranks' calls. Closing twice is harmless."""


def unknown_collective(call: Call) -> JtcollError:
    """Ends each choice among collectives, so that a new one cannot run as some other one."""
    return JtcollError(f"This engine has no {call.collective.name.lower()}. Use another backend.")
