"""Who a listener lets in, on loopback."""

import contextlib

from absl.testing import absltest

from jtcoll._control import handshake, network

_VERSION = 7


class ListenerTest(absltest.TestCase):
    def listen(self, ranks):
        listener = handshake.Listener(network.LOOPBACK, _VERSION, ranks)
        return self.enter_context(contextlib.closing(listener))

    def test_each_connection_is_filed_under_its_rank(self):
        listener = self.listen([2, 5])
        for rank in (5, 2):
            link = self.enter_context(handshake.connect(listener.contact, _VERSION, rank, 0))
            link.sendall(bytes([rank]))
        heard = {r: self.enter_context(each).recv(1) for r, each in listener.connections().items()}
        self.assertEqual(heard, {2: b"\2", 5: b"\5"})

    def test_wrong_token_version_or_rank_is_dropped_and_the_right_one_still_gets_in(self):
        listener = self.listen([1])
        other_job = (*listener.contact[:2], "00" * 16)
        for hello in (
            (other_job, _VERSION, 1),
            (listener.contact, _VERSION + 1, 1),
            (listener.contact, _VERSION, 2),
        ):
            with self.assertRaisesRegex(OSError, "cannot reach rank 3 .* GLOO_SOCKET_IFNAME"):
                handshake.connect(*hello, 3)
        self.enter_context(handshake.connect(listener.contact, _VERSION, 1, 3))
        self.enter_context(listener.connections()[1])

    def test_closing_drops_the_connections_that_nobody_took(self):
        for ranks in ([1], [1, 2]):
            listener = self.listen(ranks)
            link = self.enter_context(handshake.connect(listener.contact, _VERSION, 1, 0))
            listener.close()
            self.assertEqual(link.recv(1), b"")

    def test_closing_ends_the_wait_for_a_rank_that_never_comes(self):
        listener = self.listen([1])
        listener.close()
        self.assertRaises(OSError, listener.connections)


if __name__ == "__main__":
    absltest.main()
