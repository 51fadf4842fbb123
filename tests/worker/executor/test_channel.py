"""The event loop's end of a rank's socket, against `multiprocessing.connection` at the other."""

import pickle
import socket
import struct
import threading

import pytest

from tercet_worker.executor.channel import FOREVER, Channel, ChannelProtocol, frame

MESSAGES = [None, b"x" * 20000, ("step", [1, 2])]


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours:
        yield ours, Channel(theirs.detach())


@pytest.mark.parametrize("piece", [1, 7, 10**6])
def test_a_ranks_messages_arrive_however_they_are_cut(ends, piece):
    ours, channel = ends
    for message in MESSAGES:
        channel.send(message)
    huge = pickle.dumps("as one of over 2 GiB is framed")
    data, received = ours.recv(10**6) + struct.pack("!iQ", -1, len(huge)) + huge, []
    connection = ChannelProtocol(received.append)
    for start in range(0, len(data), piece):
        connection.data_received(data[start : start + piece])
    assert received == [*MESSAGES, pickle.loads(huge)]


def test_a_rank_takes_all_that_has_come_and_notices_the_end(ends):
    ours, channel = ends
    assert channel.receive(0) == []
    ours.sendall(b"".join(map(frame, MESSAGES)))
    assert channel.receive(FOREVER) == MESSAGES
    large = bytes(range(256)) * 40000  # more than the socket holds
    (writer := threading.Thread(target=ours.sendall, args=[frame(large)])).start()
    assert channel.receive(FOREVER) == [large]
    writer.join()
    ours.close()
    with pytest.raises(EOFError):
        channel.receive(FOREVER)
