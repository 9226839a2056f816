"""Trains Megatron's MimoModel as an embedder in any layout, and a stock one beside it."""

import copy
import re
import zlib
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.distributed import (
    finalize_model_grads,
)
from megatron.core.hyper_comm_grid import HyperCommGrid
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.mimo import MimoModel, MimoModelConfig
from megatron.core.models.mimo.optimizer import get_mimo_optimizer
from megatron.core.models.mimo.submodules.audio import AudioModalitySubmodules
from megatron.core.models.mimo.submodules.vision import VisionModalitySubmodules
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.pipeline_parallel.multimodule_communicator import MultiModulePipelineCommunicator
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import (
    MultiModuleProcessGroupCollection,
    ProcessGroupCollection,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from torch import nn

import mpcl
from mpcl.integrations.megatron import as_embedder, global_batch_schedule
from mpcl.integrations.megatron.private import make_memory_buffer
from mpcl.step import patched
from tests.harness.compare import assert_equal
from tests.harness.engines.megatron import (
    Megatron,
    dense_optimizer,
    dense_update,
    groups_of_one,
    run_megatron,
    shard,
)
from tests.harness.ranks import from_every_rank, from_rank_0
from tests.megatron.job import SHARDED

# The rows of one microbatch, over all replicas. A query's passage is the next row.
ROWS, MICROBATCHES, LENGTH, LAYERS = 4, 4, 8, 4
# With so large an epsilon, Adam's update shows the gradient's size.
CLIP_NORM = 0.2
# Dropout tells the modules apart by their widths.
WIDTHS = {"images": 4, "audio": 6, "language": 8}
TOKENS = {"images": 14, "audio": 15}
AXES = ["tp", "cp", "ep", "dp", "pp"]
# For each microbatch, the rows with an image. The first half of the rows may have none.
WITH_IMAGE = [0, 2, 3], [], [3], [0, 1, 2, 3]


class Shape(NamedTuple):
    tp: int = 1
    dp: int = 1
    pp: int = 1
    cp: int = 1
    # The first rank, if it is not the one after the last module's.
    offset: int | None = None


def batch_of(step, number, modalities):
    generator = torch.Generator().manual_seed(100 * step + number)
    tokens = torch.randint(1, 14, (ROWS, LENGTH), generator=generator)
    mask = torch.arange(LENGTH) < torch.randint(5, LENGTH + 1, (ROWS, 1), generator=generator)
    tokens[WITH_IMAGE[number], :4] = TOKENS["images"]
    if "audio" in modalities:
        tokens[number % 2 :: 2, 4] = TOKENS["audio"]
    inputs = {"images": (ROWS, 3, 2, 2), "audio": (ROWS, 3)}
    inputs = {x: torch.randn(y, generator=generator).double() for x, y in inputs.items()}
    present = {f"has {name}": (tokens == token).any(1) for name, token in TOKENS.items()}
    return {"tokens": tokens * mask, "mask": mask, **inputs, **present}


def call(model, batch, **keywords):
    tokens, inputs, dtype = batch["tokens"], {}, next(model.parameters(), torch.empty(0)).dtype
    for name, argument in ("images", "x"), ("audio", "input"):
        if (has_one := batch[f"has {name}"]).any():
            inputs[name] = {"encoder": {argument: batch[name][has_one].to(dtype)}}
    positions = torch.arange(LENGTH).expand_as(tokens)
    return model(tokens, positions, modality_inputs=inputs, **keywords)


def pairs(output):
    features, scale = output
    return features[::2], features[1::2], scale


def groups_of(grid):
    """Every rank makes every module's groups, and gets those that it belongs to."""
    axes = {name: [name] for name in AXES} | {"mp": ["tp", "pp"], "dp_cp": ["cp", "dp"]}
    groups = {name: grid.create_pg(x) for name, x in (axes | {"intra_dist_opt": AXES}).items()}
    groups |= {"expt_dp": groups["dp_cp"], "tp_ep_pp": groups["mp"], "embd": None, "pos_embd": None}
    return ProcessGroupCollection(**groups) if grid.is_current_rank_in_grid() else None


def config_of(name, groups, virtual=None, dtype=torch.float64, **more):
    is_language = name == "language"
    return TransformerConfig(
        num_layers=LAYERS if is_language else 1,
        hidden_size=WIDTHS[name],
        ffn_hidden_size=8,
        num_attention_heads=2,
        attention_dropout=0,
        add_bias_linear=False,
        use_cpu_initialization=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=groups.tp.size() if groups else 1,
        pipeline_model_parallel_size=groups.pp.size() if groups and is_language else 1,
        virtual_pipeline_model_parallel_size=virtual,
        context_parallel_size=groups.cp.size() if groups else 1,
        **{"hidden_dropout": 0.2, "finalize_model_grads_func": finalize_model_grads} | more,
    )


def stock_model(groups, configs, grids=None, vp_stage=None, attends=True):
    """`groups` holds None for a module of other ranks."""
    specs = {}
    for name in groups.keys() - {"language"}:
        encoder = ModuleSpec(Audio)
        if name == "images" and groups[name]:
            vit = {"patch_dim": 1, "img_h": 2, "img_w": 2, "model_subtype": "siglip"}
            vit |= {"add_class_token": False, "class_token_len": 0, "ln_post_impl": IdentityOp}
            own = copy.copy(groups[name])
            own.pp = own.ep  # of one rank: a later stage only projects
            encoder = ModuleSpec(
                CLIPViTModel,
                {"transformer_config": configs[name], "pg_collection": own, **vit}
                | {"transformer_layer_spec": get_vit_layer_with_local_spec()},
            )
        widths = {"in_features": WIDTHS[name], "out_features": WIDTHS["language"]}
        has_encoder = not grids or (groups[name] and groups[name].pp.rank() == 0)
        specs[name] = ModuleSpec(
            VisionModalitySubmodules if name == "images" else AudioModalitySubmodules,
            {"pg_collection": groups[name]},
            {"encoders": {"encoder": encoder} if has_encoder else {}}
            | {"input_projections": [ModuleSpec(nn.Linear, widths)]},
        )
    language = {"config": configs["language"], "vocab_size": 16, "max_sequence_length": LENGTH}
    if own := groups["language"]:
        depth = own.pp.rank() + own.pp.size() * (vp_stage or 0)
        stages = own.pp.size() * (configs["language"].virtual_pipeline_model_parallel_size or 1)
        language |= {"pre_process": depth == 0, "post_process": depth == stages - 1}
        language |= {"pg_collection": own, "vp_stage": vp_stage}
    language["transformer_layer_spec"] = layer = get_gpt_layer_local_spec()
    if not attends:  # local attention refuses context parallelism
        layer.submodules.self_attention = layer.submodules.input_layernorm = IdentityOp
        layer.submodules.self_attn_bda = IdentityFuncOp
    config = MimoModelConfig(
        language_model_spec=ModuleSpec(GPTModel, language),
        modality_submodules_spec=dict(sorted(specs.items())),
        special_token_ids={name: TOKENS[name] for name in specs},
        module_to_grid_map=grids,
    )
    return MimoModel(config, cp_group=own and own.cp).to(configs["language"].params_dtype)


class Audio(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, WIDTHS["audio"]), nn.Tanh(), nn.Dropout(0.2))


def whole_names(model):
    """Its parameters, under their names in a model that is not split."""
    layers = model.language_model.decoder.layers if model.language_model else []

    def renamed(name):
        pattern = r"(?<=^language_model\.decoder\.layers\.)\d+"
        return re.sub(pattern, lambda x: str(layers[int(x[0])].layer_number - 1), name)

    return {renamed(name): x for name, x in model.named_parameters()}


def module_of(name):
    return "language" if name.startswith("language") else name.split(".")[1]


def first_value(name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator).double() / 2 + ("norm.weight" in name)


def on_ranks(work, **shapes):
    """Return `work(cluster)` of every rank."""
    placed, end = {}, 0
    for name, shape in shapes.items():
        placed[name] = shape._replace(offset=end if shape.offset is None else shape.offset)
        end = placed[name].offset + shape.tp * shape.cp * shape.dp * shape.pp

    return run_megatron(end, lambda _: work(Cluster(placed)))


class Cluster:
    """A rank's groups. They are made once, and serve many jobs."""

    def __init__(self, shapes):
        self.shapes = shapes
        self.grids = {
            name: HyperCommGrid([x.tp, x.cp, 1, x.dp, x.pp], AXES, x.offset, "gloo")
            for name, x in shapes.items()
        }
        self.groups = {name: groups_of(grid) for name, grid in self.grids.items()}
        self.own = {name: x for name, x in self.groups.items() if x}
        self.is_separate, self.attends = len(self.own) < len(shapes), shapes["language"].cp == 1
        make_memory_buffer()
        self.alone = groups_of_one()
        # Tensor-parallel peers draw alike, in any module.
        widest = max(self.own.values(), key=lambda x: x.tp.size())
        seed = 1 + dist.get_process_group_ranks(widest.tp)[0]
        tensor_parallel.model_parallel_cuda_manual_seed(seed, tp_rank=0, ep_rank=0, etp_rank=0)
        torch.manual_seed(seed)


class Job(Megatron):
    """
    Args:
        frozen: a pattern for the parameters that do not learn.
        apart: each module has a DDP of its own, as it must on separate ranks.
        config, ddp, bridge: keywords of the language model's config, DDP's and the communicator.
        adam: Megatron's optimizer steps and clips, in float32 as it has no float64. Otherwise SGD.
    """

    def __init__(
        self, cluster, keep="auto", *, pooling="last", frozen="$^", virtual=None,
        apart=False, config=None, ddp=None, bridge=None, adam=False, once=0,
    ):  # fmt: skip
        self.cluster, self._pooling, self._frozen = cluster, pooling, frozen
        schedule = global_batch_schedule(mpcl.RetrievalLoss(), keep=keep, once=once)
        groups, own, shapes = cluster.groups, cluster.own, cluster.shapes
        is_uneven = not cluster.is_separate and len(set(shapes.values())) > 1
        config = {"variable_seq_lengths": cluster.is_separate, **(config or {})}
        config["moe_token_dispatcher_type"] = "alltoall"  # which variable_seq_lengths asks for
        config |= {"dtype": torch.float32} if adam else {}
        configs = {
            name: config_of(name, x, virtual if name == "language" else None, **config)
            for name, x in groups.items()
        }
        self.configs, self._masks, ddp = configs, {}, ddp or {}
        grids = cluster.grids if cluster.is_separate or is_uneven else None
        stages = range(virtual) if virtual else [None]
        self.chunks = [stock_model(groups, configs, grids, x, cluster.attends) for x in stages]
        as_embedder(self.chunks, 4, pooling=pooling)
        parameters = {n: x for chunk in self.chunks for n, x in whole_names(chunk).items()}
        for name, x in parameters.items():
            shape, tp = list(x.shape), own[module_of(name)].tp
            if getattr(x, "tensor_model_parallel", False):
                shape[x.partition_dim] *= tp.size()
            x.data = shard(x, first_value(name, shape), tp).to(x.dtype, copy=True)
            x.requires_grad = not re.search(frozen, name)
        super().__init__(configs["language"], parameters, schedule)

        def wrapped(name, module):
            if not any(x.requires_grad for x in module.parameters()):
                return module
            return self.wrap(module, own[name], configs[name], **ddp)

        if apart or cluster.is_separate:
            self.model = self.chunks
            for chunk in self.chunks:
                for name, module in list(chunk.modality_submodules.items()):
                    chunk.modality_submodules[name] = wrapped(name, module)
                if chunk.language_model:
                    chunk.language_model = wrapped("language", chunk.language_model)
        else:
            self.model = [wrapped("language", chunk) for chunk in self.chunks]
        self.overlap(**ddp)

        if cluster.is_separate:
            topology = {name: ["language"] * (name != "language") for name in groups}
            ranks = {"module_output_ndim": dict.fromkeys(TOKENS, 2), **(bridge or {})}
            link = MultiModulePipelineCommunicator(cluster.grids, topology, self.config, **ranks)
            given = MultiModuleProcessGroupCollection(
                own, "language" if "language" in own else None
            )
        else:
            link, given = P2PCommunicator(own["language"].pp, self.config), own["language"]
        self.keywords = {"p2p_communicator": link, "pg_collection": given}
        if adam:
            options = {name: ddp[name] for name in SHARDED if name in ddp}
            options = self.adam(clip_grad=CLIP_NORM, **options)
            self.optimizer = get_mimo_optimizer(self.chunks[0], options)

    def batches(self):
        """This rank's rows of each microbatch."""
        own = self.cluster.own
        for number in range(MICROBATCHES):
            whole = batch_of(self.steps, number, self.cluster.groups)

            def rows(name, x):
                dp = own.get(name, own.get("language") or next(iter(own.values()))).dp
                return x.chunk(dp.size())[dp.rank()]

            yield {"number": number} | {
                name: rows(name.removeprefix("has "), x) for name, x in whole.items()
            }

    def forward_step(self, data, model):
        batch = next(data)
        with self._noting_masks(batch["number"], self.model.index(model)):
            return self.call(model, batch), pairs

    def call(self, model, batch):
        return call(model, batch, pooling_mask=batch["mask"])

    def forward_backward(self, **changes):
        self._masks.clear()
        return self.run_schedule(
            list(self.batches()),
            changes,
            forward_step_func=self.forward_step,
            seq_length=LENGTH,
            micro_batch_size=ROWS // self.cluster.shapes["language"].dp,
        )

    def assert_exact(self, steps=2, scale=1.0, evaluates=False):
        """The value and gradients are one process's. `evaluates` adds a forward-only run."""
        if dist.get_rank() == 0:
            dense = Dense(self.cluster, self._pooling, self._frozen, self.optimizer)
        # An update is a small difference of float32 weights.
        tolerance = 1e-3 if self.optimizer else 1e-10
        for forward_only in [False] * steps + [True] * evaluates:
            results = self.forward_backward(forward_only=forward_only)
            masks, language = from_every_rank(self._masks), self.cluster.groups["language"]
            expected = from_rank_0(lambda masks=masks: dense.step(self.steps, masks))
            is_last = bool(language) and language.pp.rank() == language.pp.size() - 1
            assert len(results) == MICROBATCHES * is_last
            for result in results:
                assert_equal(result["loss"][0], expected["loss"], tolerance, "loss")
            for name, found in self.update(scale).items() if not forward_only else ():
                x, tp = self.parameters[name], self.cluster.own[module_of(name)].tp
                assert_equal(found, shard(x, expected[name], tp), tolerance, name)

    def weights(self):
        """Its optimizer is one for each module, so the stale shards are fetched."""
        self.chunks[0].start_param_sync(force_sync=True)
        return {name: x.detach().clone() for name, x in self.parameters.items()}

    @contextmanager
    def _noting_masks(self, number, chunk):
        """Dropout draws from the real generators every time. Only the first draw is noted."""
        drawn, draw = defaultdict(list), F.dropout

        def dropout(x, p=0.5, training=True, inplace=False):
            if not (p and training):
                return x
            drawn[x.shape[-1]].append(mask := draw(torch.ones_like(x), p, training))
            return x * mask

        with patched(F, "dropout", dropout):
            yield
        for name, groups in self.cluster.own.items():
            if groups.tp.rank() == 0:
                place = name, number, chunk, groups.pp.rank(), groups.dp.rank()
                self._masks.setdefault(place, drawn[WIDTHS[name]])


class Dense:
    """A stock MimoModel on one process, with the masks that the ranks drew and a head by hand."""

    def __init__(self, cluster, pooling, frozen, adam=False):
        groups = dict.fromkeys(cluster.groups, cluster.alone)
        with torch.random.fork_rng([]):
            self._model = stock_model(
                groups, {x: config_of(x, None) for x in groups}, attends=cluster.attends
            )
        self._model.language_model.post_process, self._pooling = False, pooling
        self._head = {
            "language_model.head.projections.0.weight": torch.empty(4, WIDTHS["language"]),
            "language_model.head.logits.log_scale": torch.empty(1),
        }
        self._parameters = dict(self._model.named_parameters()) | self._head
        for name, x in self._parameters.items():
            x.data = first_value(name, x.shape)
            x.requires_grad = not (re.search(frozen, name) or "output_layer" in name)
        self._learning = {name: x for name, x in self._parameters.items() if x.requires_grad}
        self._optimizer = dense_optimizer(self._learning.values(), adam)
        self._clip = adam and CLIP_NORM

    def step(self, step, masks):
        masks, features = {place: x for theirs in masks for place, x in theirs.items()}, []
        for number in range(MICROBATCHES):
            batch = batch_of(step, number, self._model.special_token_ids)
            with patched(F, "dropout", self._dropout(masks, number)):
                hidden = call(self._model, batch)[0]
            ends = zip(hidden.unbind(1), batch["mask"].sum(1), strict=True)
            features += [x[n - 1] if self._pooling == "last" else x[:n].mean(0) for x, n in ends]
        weight, log_scale = self._head.values()
        a, b, scale = pairs((F.normalize(torch.stack(features) @ weight.T), log_scale.exp()))
        logits, labels = scale * a @ b.T, torch.arange(len(a))
        value = F.cross_entropy(logits, labels)
        return dense_update(value, self._learning, self._optimizer, self._clip)

    def _dropout(self, masks, number):
        calls = defaultdict(lambda: defaultdict(list))
        for (name, of, *stage, _), drawn in sorted(masks.items(), key=lambda x: x[0]):
            for index, mask in enumerate(drawn if of == number else ()):
                calls[WIDTHS[name]][*stage, index].append(mask)
        queues = {width: [x[key] for key in sorted(x)] for width, x in calls.items()}

        def dropout(x, p=0.5, *_, **__):
            if not p or x.shape[-1] not in queues:
                return x
            # Audio, and the text's embeddings, are flat. The rest is [sequence, rows, width].
            is_flat = x.ndim == 2 or (x.shape[-1] == WIDTHS["language"] and x.shape[1] == 1)
            return x * torch.cat(queues[x.shape[-1]].pop(0), 0 if is_flat else 1)

        return dropout
