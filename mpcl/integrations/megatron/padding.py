"""Finds an embedder's padding in what its forward was given, and refuses to use it unseen.

Neither the head nor attention may take padding, or a pack's other sequences, for part of a text.
"""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcl.comm import Peers
from mpcl.integrations.megatron import signs
from mpcl.integrations.megatron.pooling import positions_in_sequence, sequences_of
from mpcl.integrations.megatron.signs import Flag
from mpcl.validation import describe

_ATTENDS_TO_PADDING = (
    "the embedder's tokens would attend to padding. Pad on the right under causal attention. "
    "Otherwise pass a boolean attention_mask, [rows, 1, sequence, sequence] and true where a key "
    "is hidden, on every stage. If the repeated tokens that pooling_mask leaves out are no "
    "padding, pass padding_mask, true on the padding alone."
)
_ATTENDS_ACROSS = (
    "attention would cross the packed sequences, since cu_seqlens reaches only the head. Pass "
    "packed_seq_params, or a boolean attention_mask, [1, 1, tokens, tokens] and true where a key "
    "is hidden, that keeps them apart."
)
_IGNORES_MASK = (
    " This model's layers ignore such a mask. Use Transformer Engine's attention with "
    "attn_mask_type=AttnMaskType.arbitrary, or the local one with masked_softmax_fusion=False."
)
_UNREADABLE = (
    "the embedder's head cannot tell the padding from this attention_mask, in which a token that "
    "is not hidden from all cannot see the one before it. Pass pooling_mask=, [rows, sequence] and "
    "true on the tokens that count."
)
_AMBIGUOUS = (
    "with as many rows as tokens, a boolean attention_mask of two dimensions may be [rows, "
    "sequence] or [queries, keys]. Give the first as integers, and the second four dimensions."
)


class Reading:
    """One forward's arguments, read before it runs.

    Args:
        given: its arguments by name.
        cp: the ranks over which their sequences are split.
        placeholders: the ids that stand for images and the like.
    """

    def __init__(
        self, model: Any, given: Mapping[str, Any], cp: Peers, placeholders: Collection[int] = ()
    ) -> None:
        for name in ("pooling_mask", "padding_mask"):
            if not isinstance(x := given.get(name), Tensor | None):
                raise ValueError(f"{name} must be a tensor [rows, sequence]; got {describe(x)}.")
        self._model, self._given, self._cp = model, given, cp
        self._refusals: list[tuple[Flag, str]] = []
        self._device = next(model.parameters(), Tensor()).device
        packings = (given.get(name) for name in ("cu_seqlens", "packed_seq_params"))
        self.packing = next((x for x in packings if x is not None), None)
        # What attention is to get, and what the head is.
        self.attention_mask, self.mask = given.get("attention_mask"), given.get("pooling_mask")
        self._is_told = self.mask is not None

        dense = self._dense()
        self._shape = rows, length = self._find_shape(dense)
        # Which sequence of the pack each token is in, and whether it is within that one's length.
        self._sequence = self._in_pack = None
        if self.packing is not None and rows == 1 and length:
            self._sequence, self._in_pack = sequences_of(self.packing, length, cp, self._device)
        self._visible = self._visible_keys(dense)

        padding = self._padding()
        if not self._is_told and padding is not None:
            self.mask = ~padding
            if given.get("padding_mask") is None and self._visible is not None:
                self._check_readable(self._visible, self.mask)
        if attention := _Attention.of(model):
            is_unmasked = dense is None and given.get("packed_seq_params") is None
            signs.current().is_unmasked |= is_unmasked
            self._check_attention(attention, padding, placeholders)

    def finish(self, hidden: Tensor, mask: Tensor | None, packing: Any) -> Any:
        """What the stage returns: its head's result, or without a head `hidden`.

        Within a step the stages compare their signs later. Elsewhere a head's stage judges alone.

        Args:
            mask, packing: this reading's, as the model has split them.
        """
        noted, output, has_head = signs.current(), hidden, hasattr(self._model, "head")
        if has_head:
            if mask is not None and not self._is_told and len(mask) == 1:
                mask = mask.expand(hidden.shape[1], -1)
            output = self._model.head(hidden, masks=[mask], cu_seqlens=[packing])
        for flag, message in self._refusals:
            signs.refuse_if(flag, message)
        if has_head and self._is_told:
            noted.blind.append(False)
            return output
        found = False if self.mask is None else self._leaves_out(self.mask)
        hints = [] if self._is_told else [*self._hints(self._given)]
        outer = noted.keywords.get("pooling_mask")
        is_outer = isinstance(outer, Tensor)
        noted.padded += [self._leaves_out(outer)] if is_outer else self._hints(noted.keywords)
        if not has_head:
            noted.padded += [found, *hints]
            return output
        noted.blind.append(is_blind := found ^ True)
        signs.refuse_if(signs.any_of(hints) & is_blind, signs.NEVER_ARRIVED)
        return output

    def _dense(self) -> Tensor | None:
        """`attention_mask` as `[rows, heads, queries, keys]`, true where a key is hidden."""
        if not isinstance(mask := self.attention_mask, Tensor) or mask.ndim < 2:
            return None
        if mask.ndim == 3 and len(mask) > 1:
            raise ValueError(
                "attention would take the first of attention_mask's three dimensions for its "
                f"heads. Pass [rows, 1, queries, keys]; got {describe(mask)}."
            )
        if mask.ndim == 2:
            if mask.dtype != torch.bool or not 1 < len(mask) == mask.shape[1]:
                self.attention_mask = None  # it marks tokens, which Megatron's attention cannot use
                return None
            if mask.shape == self._find_shape(None):
                is_plain = ~mask.any() | (mask == torch.ones_like(mask).triu(1)).all()
                self._refusals.append((~is_plain, _AMBIGUOUS))
        return mask[(None,) * (4 - mask.ndim)].to(self._device, torch.bool)

    def _find_shape(self, dense: Tensor | None) -> tuple[int, int]:
        """The rows and tokens, of which a later stage may be told nothing."""
        names = ["pooling_mask", "padding_mask", "input_ids", "loss_mask", "labels"]
        found = [self._given.get(name) for name in names]
        found += [self._given.get("attention_mask")] * (self.attention_mask is None)
        shapes = [(len(x), x.shape[1]) for x in found if isinstance(x, Tensor) and x.ndim == 2]
        if dense is not None and all(x is None for x in found[:2]):
            length = dense.shape[3] // self._cp.size
            shapes = [*(x for x in shapes if x[1] == length), (len(dense), length)]
        return shapes[0] if shapes else (0, 0)

    def _per_token(self, name: str) -> Tensor | None:
        """That argument, if it has an entry for each token."""
        x = self._given.get(name)
        return x.to(self._device) if isinstance(x, Tensor) and x.shape == self._shape else None

    def _visible_keys(self, dense: Tensor | None) -> Tensor | None:
        """`[rows, queries, keys]`, among this rank's tokens."""
        (rows, length), cp = self._shape, self._cp
        if dense is None or dense.shape[3] != length * cp.size:
            return None
        if len(dense) not in (1, rows) or dense.shape[2] not in (1, length):
            return None
        if cp.size > 1:  # it splits the queries, and leaves the keys whole
            if self.packing is not None:
                return None
            index = torch.arange(length, device=self._device)
            dense = dense[..., positions_in_sequence(index, length, cp)]
        return (~dense.all(1)).expand(-1, length, -1)

    def _padding(self) -> Tensor | None:
        """Where the masks say that it is."""
        if (padding := self._given.get("padding_mask")) is not None:
            return padding.to(self._device, torch.bool)
        if (visible := self._visible) is not None:
            return ~(visible.any(1) & visible.any(2))
        marks, counted = self._per_token("attention_mask"), self._per_token("pooling_mask")
        if marks is None or counted is None:
            return None
        # True is padding to Megatron, and a token to Hugging Face. The tokens that count say which.
        return marks.bool() != (marks.bool() & counted.bool()).any()

    def _check_readable(self, visible: Tensor, real: Tensor) -> None:
        """Padding that sees itself, or is a segment of its own, looks like another text."""
        is_cut = ~visible.diagonal(-1, 1, 2) & real[:, 1:] & real[:, :-1]
        if self._sequence is not None and self._in_pack is not None:
            is_cut = is_cut & (self._sequence.diff() == 0) & self._in_pack[:, 1:]
        if self._cp.size > 1:  # this rank's two chunks are no neighbours
            is_cut[:, self._shape[1] // 2 - 1] = False
        self._refusals.append((is_cut.any(), _UNREADABLE))

    def _check_attention(
        self, attention: "_Attention", padding: Tensor | None, placeholders: Collection[int]
    ) -> None:
        counted, sequence = self._per_token("pooling_mask"), self._sequence
        if padding is not None and padding.shape not in (self._shape, (1, self._shape[1])):
            padding = None
        if counted is not None and self._given.get("padding_mask") is None:
            fillers = self._fillers(counted.bool(), placeholders)
            padding = fillers if padding is None else padding | fillers
        flags = [counted, self._in_pack, None if padding is None else ~padding]
        if not (known := [x.bool() for x in flags if x is not None]):
            return
        queries = functools.reduce(operator.and_, known)
        # First, as it would be without a mask.
        crosses: Flag = sequence is not None and (queries & (sequence > sequence[:, :1])).any()
        attends: Flag = padding is not None and (queries & attention.sees(padding, sequence)).any()
        if self._given.get("packed_seq_params") is not None:
            signs.current().hides.append(crosses)
            crosses = False
        elif self._visible is not None and attention.obeys_mask:
            signs.current().hides += [crosses, attends]
            visible = self._visible & queries[..., None]
            attends = padding is not None and (visible.any(1) & padding).any()
            if sequence is not None:
                crosses = (visible & (sequence[..., None] != sequence[:, None])).any()
        remedy = "" if attention.obeys_mask else _IGNORES_MASK
        self._refusals += [(crosses, _ATTENDS_ACROSS + remedy)]
        self._refusals += [(attends, _ATTENDS_TO_PADDING + remedy)]

    def _fillers(self, counted: Tensor, placeholders: Collection[int]) -> Tensor:
        """The padding among what `pooling_mask` leaves out, which may also be prompts and images.

        A row begins or ends with it, one id repeated, and the rows have unequally much of it.
        """
        found, tokens = torch.zeros_like(counted), self._per_token("input_ids")
        # A wrapper has placeholders of its own, and only the first rank has the rows' ends.
        is_wrapped = self._given.get("decoder_input") is not None
        if tokens is None or is_wrapped or self._cp.rank or len(tokens) == 1:
            return found
        has_text = counted.any(1, keepdim=True)
        is_out = functools.reduce(operator.and_, [tokens != x for x in placeholders], ~counted)
        pairs = is_out[:, 1:] & is_out[:, :-1] & (tokens.diff() == 0)
        is_repeated = (F.pad(pairs, (1, 0)) | F.pad(pairs, (0, 1))) & has_text
        for end in (0, -1):
            same = is_repeated & is_repeated[:, end, None] & (tokens == tokens[:, end, None])
            counts = same.sum(1, keepdim=True)
            found |= same & ((counts < counts.max()) & has_text).any()
        return found

    def _hints(self, given: Mapping[str, Any]) -> Iterator[Flag]:
        """Signs of padding that do not say where it is."""
        is_hidden = given.get("decoder_input") is not None and "pooling_mask" not in given
        yield is_hidden and self.packing is None
        # These two leave out prompts and images too.
        if isinstance(mask := given.get("loss_mask"), Tensor):
            yield self._leaves_out(mask)
        if isinstance(labels := given.get("labels"), Tensor):
            yield self._leaves_out(labels != -100)
        if isinstance(mask := given.get("padding_mask"), Tensor):
            yield self._leaves_out(mask == 0)
        mask = given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim == 2 and mask is not self.attention_mask:
            yield self._leaves_out(mask) & self._leaves_out(mask == 0)

    def _leaves_out(self, mask: Any) -> Flag:
        """Any token that the head would otherwise count."""
        is_out = ~mask.to(self._device, torch.bool)
        if self.packing is None:
            return is_out.any()
        # A mask of another shape is that of the rows before they were packed.
        is_of_pack = self._in_pack is not None and is_out.shape == self._shape
        return is_of_pack and (is_out & self._in_pack).any()


class _Attention(NamedTuple):
    """How a stage's layers mix tokens."""

    is_causal: bool
    obeys_mask: bool

    def sees(self, keys: Tensor, sequence: Tensor | None) -> Tensor:
        """Which of the `[rows, tokens]` attend to any of `keys` in their own sequence."""
        number = 0 if sequence is None else sequence
        found = torch.where(keys, number, -1).cummax(1).values == number
        if not self.is_causal:
            later = torch.where(keys, number, torch.iinfo(torch.int64).max).flip(1)
            found |= later.cummin(1).values.flip(1) == number
        return found

    @classmethod
    def of(cls, model: Any) -> "_Attention | None":
        """None if none does so in a way that we know."""
        layers = getattr(model.decoder, "layers", ())
        mixers = (getattr(x, "self_attention", getattr(x, "mixer", None)) for x in layers)
        found = [x for x in map(cls._of_mixer, mixers) if x]
        return cls(*map(all, zip(*found, strict=True))) if found else None

    @classmethod
    def _of_mixer(cls, mixer: Any) -> "_Attention | None":
        core = getattr(mixer, "core_attention", mixer)
        # By name, as not every installation can import them.
        classes = {x.__name__ for x in type(core).__mro__}
        if classes & {"GatedDeltaNet", "MambaMixer"}:
            return cls(is_causal=True, obeys_mask=False)
        if not (kind := getattr(getattr(mixer, "attn_mask_type", None), "name", None)):
            return None
        if softmax := getattr(core, "scale_mask_softmax", None):
            is_fused = softmax.scaled_masked_softmax_fusion and softmax.input_in_float16
            return cls(kind == "causal", not (is_fused and kind == "causal"))
        takes_mask = kind == "arbitrary" or "padding" in kind
        return cls("causal" in kind, takes_mask or "TEDotProductAttention" not in classes)
