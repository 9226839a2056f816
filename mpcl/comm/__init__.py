"""Groups, the handshake, collectives and exchanges. Knows nothing of losses."""

from mpcl.comm.collectives import (
    Transfer,
    all_gather,
    neighbour_exchange,
    neighbour_exchange_bidir,
    swap,
)
from mpcl.comm.exchange import EXCHANGES, open_exchange
from mpcl.comm.groups import DEFAULT_TIMEOUT, GroupLike, Peers, engine_group, resolve
from mpcl.comm.handshake import (
    Fault,
    Opening,
    Span,
    all_or_none,
    also_agreeing,
    by_rank,
    disagreement,
    gather_objects,
    handshake,
    holding_errors,
    raise_any_error,
    share_status,
    taking_part,
)
from mpcl.comm.rows import Exchange, Piece, RowCounts, Shard, Visit, gather_rows, zero_grad
from mpcl.comm.wire import Traffic, all_max, all_sum, metered, never_compiled

__all__ = [
    "DEFAULT_TIMEOUT",
    "EXCHANGES",
    "Exchange",
    "Fault",
    "GroupLike",
    "Opening",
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
    "all_or_none",
    "all_sum",
    "also_agreeing",
    "by_rank",
    "disagreement",
    "engine_group",
    "gather_objects",
    "gather_rows",
    "handshake",
    "holding_errors",
    "metered",
    "neighbour_exchange",
    "neighbour_exchange_bidir",
    "never_compiled",
    "open_exchange",
    "raise_any_error",
    "resolve",
    "share_status",
    "swap",
    "taking_part",
    "zero_grad",
]
