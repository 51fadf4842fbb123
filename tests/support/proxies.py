"""A TCP proxy on loopback that damages what it relays."""

import contextlib
import socket
import threading

from tests.support.processes import free_port


class FaultyProxy:
    """`cut_after` counts the bytes that the server sends on any connection but the first, which is the gateway's."""

    def __init__(self, port):
        self._target, self._listener = port, socket.create_server(("127.0.0.1", own := free_port()))
        self.address, self.cut_after, self.num_cuts, self.flips = f"127.0.0.1:{own}", None, 0, False
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for end in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                is_faulty = bool(self._sockets)
                self._sockets += client, server
                for ends in ((client, server, False), (server, client, is_faulty)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, is_faulty):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if is_faulty and self.cut_after is not None:
                    if len(data) > self.cut_after:
                        at, self.cut_after, self.num_cuts = self.cut_after, None, self.num_cuts + 1
                        if not self.flips:
                            target.sendall(data[:at])
                            break
                        data[at] ^= 1
                    else:
                        self.cut_after -= len(data)
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
