"""The table of docs/multimodal.md: separate towers against both in one pipeline, simulated.

The real schedules run on small stand-ins, for their orders and messages. A stand-in has one number
for each row of each tower, where the real model has tokens × width.
"""

from collections import namedtuple

import torch
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import nn

import mpcl
from mpcl.comm.wire import metered
from mpcl.integrations.megatron import global_batch_schedule, tower_groups
from tests.harness.docs import ROOT
from tests.harness.engines.megatron import run_megatron
from tests.harness.simulation import passes, recording_work
from tests.megatron.job import Setup

Size = namedtuple("Size", "layers width tokens")
MODELS = {
    "B/16 at 224": {"image": Size(12, 768, 196), "text": Size(12, 768, 64)},
    "L/16 at 384": {"image": Size(24, 1024, 576), "text": Size(24, 1024, 64)},
    "g/16 at 384": {"image": Size(40, 1536, 576), "text": Size(27, 1152, 64)},
}
LAYOUTS = [
    {"image text": {"pp": 8}},
    {"image": {"pp": 7}, "text": {}},
    {"image": {"pp": 6}, "text": {"dp": 2}},
]
BATCH, FEATURES, TEXT_ROWS, ROWS = 512, 768, 128, (16, 64)
FLOPS, BYTES_A_SECOND, LEAST_FOR_A_LAYER = 400e12, 50e9, 0.2e-3


class StandIn(nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, towers, is_last):
        super().__init__()
        self.config, self.towers, self.is_last = config, towers, is_last
        self.weight, self.sent = nn.Parameter(torch.ones(1, dtype=torch.float64)), None

    def set_input_tensor(self, received):
        (self.received,) = received

    def forward(self, x):
        x = self.weight * (x if self.received is None else self.received)
        if not self.is_last:
            self.sent = dict(zip(self.towers, (part.numel() for part in x), strict=True))
            return x
        features = x.expand(-1, -1, FEATURES).float()
        given = {f"{name}_features": y for name, y in zip(self.towers, features, strict=True)}
        return given | ({"logit_scale": 1.0, "logit_bias": 0.0} if "text" in self.towers else {})


def record(layout, name, groups, rows):
    towers, rows = name.split(), TEXT_ROWS if name == "text" else rows
    config = Setup().transformer_config()
    config.hidden_size, config.pipeline_model_parallel_size = 1, groups.pp.size()
    config.finalize_model_grads_func = None
    model = StandIn(config, towers, groups.pp.rank() == groups.pp.size() - 1)
    loss = mpcl.SigLipLoss() if len(layout) == 1 else mpcl.SeparateTowers(mpcl.SigLipLoss())
    count = BATCH // rows // groups.dp.size()
    with recording_work() as order, metered() as traffic:
        global_batch_schedule(loss, keep="all")(
            forward_step_func=lambda data, model: (model(next(data)), None),
            data_iterator=iter(torch.randn(count, len(towers), rows, 1, dtype=torch.float64)),
            model=model,
            num_microbatches=count,
            seq_length=len(towers),
            micro_batch_size=rows,
            pg_collection=groups,
            p2p_communicator=P2PCommunicator(groups.pp, config),
        )
    return {
        "name": name,
        "rows": rows,
        "order": order,
        "sent": model.sent,
        "met": traffic.bytes_sent,
    }


def seconds(layout, records, sizes):
    firsts, seconds = [], []
    for name, axes in layout.items():
        stages, replicas = axes.get("pp", 1), axes.get("dp", 1)
        own = [x for x in records if x["name"] == name][::replicas]
        forward = message = weights = 0
        for tower in name.split():
            layers, width, tokens = sizes[tower]
            flops = own[0]["rows"] * tokens * (24 * width**2 + 4 * tokens * width)
            forward += layers / stages * max(flops / FLOPS, LEAST_FOR_A_LAYER)
            message += 2 * (own[0]["sent"] or {tower: 0})[tower] * tokens * width / BYTES_A_SECOND
            weights += layers / stages * 12 * width**2
        first, second = passes([x["order"] for x in own], forward, message)
        firsts.append(first)
        seconds.append(second + 2 * (1 - 1 / replicas) * 4 * weights / BYTES_A_SECOND)
    return max(firsts) + max(x["met"] for x in records) / BYTES_A_SECOND + max(seconds)


def test_the_manuals_table_follows_from_the_recorded_orders_and_messages():
    def work(_):
        dealt = [(layout, *tower_groups(**layout)) for layout in LAYOUTS]
        return [[record(*x, rows) for x in dealt] for rows in ROWS]

    by_rank, table = run_megatron(8, work), []
    for model, sizes in MODELS.items():
        for index, rows in enumerate(ROWS):
            each = zip(LAYOUTS, zip(*(x[index] for x in by_rank), strict=True), strict=True)
            packed, *apart = (seconds(layout, records, sizes) for layout, records in each)
            ratios = " | ".join(f"{x / packed:.2f}" for x in apart)
            table.append(f"| {model} | {rows} | {1000 * packed:.0f} ms | {ratios} |")
    print(*table, sep="\n")
    assert "\n".join(table) in (ROOT / "docs/multimodal.md").read_text()
