"""Which rank has died. Each keeps an idle connection to rank 0, and the system closes it when a process ends.

The kernel does the beating, so a rank that is busy, or holds the GIL, never looks dead.
"""

import os
import select
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress

CONNECT_SECONDS = 20
# A machine that is switched off closes nothing. Probes find it after 5 + 4 x 3 seconds of silence.
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 4}


class Heartbeat:
    def __init__(self, job: str, rank: int, size: int, gather: Callable[[object], list]) -> None:
        """All ranks make one together. Rank 0 listens only until the others have called."""
        self.peers: dict[socket.socket, int] = {}
        host = os.getenv("MASTER_ADDR") or gather(socket.gethostname())[0]
        is_local = host in ("localhost", "127.0.0.1", "::1") or os.getenv("LOCAL_WORLD_SIZE") == str(size)
        place = "127.0.0.1" if is_local else "", 0
        with socket.create_server(place, backlog=size) if rank == 0 else nullcontext() as server:
            port = gather(server and server.getsockname()[1])[0]
            has_called = rank != 0 and self._call(("127.0.0.1" if is_local else host, port), f"{job}{rank:8}")
            callers = sum(gather(has_called))
            if server:
                self._accept(server, job, callers)
        for peer in self.peers:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(lambda name: hasattr(socket, name), KEEPALIVE):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEPALIVE[name])
        os.register_at_fork(after_in_child=self._close)  # or a loader's worker would keep a dead rank alive

    def _call(self, address: tuple[str, int], greeting: str) -> bool:
        with suppress(OSError):  # behind a firewall, a dead rank is left to --ddp_timeout
            peer = socket.create_connection(address, CONNECT_SECONDS)
            peer.sendall(greeting.encode())
            self.peers[peer] = 0
        return bool(self.peers)

    def _accept(self, server: socket.socket, job: str, callers: int) -> None:
        server.settimeout(CONNECT_SECONDS)
        while len(self.peers) < callers:
            peer, _ = server.accept()
            peer.settimeout(CONNECT_SECONDS)
            if (greeting := peer.recv(len(job) + 8)).startswith(job.encode()):
                self.peers[peer] = int(greeting[len(job) :])

    def _close(self) -> None:
        while self.peers:
            self.peers.popitem()[0].close()

    def dead_rank(self) -> int | None:
        """Nothing is ever sent, so a connection with something to read has ended."""
        poll, ranks = select.poll(), {peer.fileno(): rank for peer, rank in self.peers.items()}
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        return next((ranks[descriptor] for descriptor, _ in poll.poll(0)), None)
