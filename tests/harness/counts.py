from contextlib import contextmanager
from unittest.mock import patch

from mpcl.comm.presence import Rendezvous


@contextmanager
def counting_handshakes():
    """Gives a list that gets the caller of each handshake with another rank."""
    callers, start = [], Rendezvous.__init__

    def counted(self, peers, caller):
        callers.append(caller)
        start(self, peers, caller)

    with patch.object(Rendezvous, "__init__", counted):
        yield callers
