"""Groups, the handshake, collectives and exchanges. Knows nothing of losses."""

from mpcl.comm.collectives import (
    Transfer,
    all_gather,
    neighbour_exchange,
    neighbour_exchange_bidir,
    swap,
)
from mpcl.comm.eager import never_compiled
from mpcl.comm.exchange import EXCHANGES, open_exchange
from mpcl.comm.groups import DEFAULT_TIMEOUT, GroupLike, Peers, engine_group, resolve
from mpcl.comm.handshake import also_agreeing, by_rank, disagreement, gather_objects, handshake
from mpcl.comm.rows import RowCounts, gather_rows
from mpcl.comm.status import Fault, Span, share_status
from mpcl.comm.visit import Exchange, Piece, Shard, Visit, zero_grad
from mpcl.comm.wire import Traffic, all_max, all_sum, metered

__all__ = [
    "DEFAULT_TIMEOUT",
    "EXCHANGES",
    "Exchange",
    "Fault",
    "GroupLike",
    "Peers",
    "Piece",
    "RowCounts",
    "Shard",
    "Span",
    "Traffic",
    "Transfer",
    "Visit",
    "all_gather",
    "all_max",
    "all_sum",
    "also_agreeing",
    "by_rank",
    "disagreement",
    "engine_group",
    "gather_objects",
    "gather_rows",
    "handshake",
    "metered",
    "neighbour_exchange",
    "neighbour_exchange_bidir",
    "never_compiled",
    "open_exchange",
    "resolve",
    "share_status",
    "swap",
    "zero_grad",
]
