"""LLaDA2.2's algorithm: `joint_threshold`, where a slot may also delete itself or open a gap."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, Probability, ranks
from dllm_backend.algorithms.scores import Scores, Vocabulary
from dllm_backend.validation import Integer

MAX_POST_EDIT_STEPS = 64


class JointThresholdInDel(Algorithm):
    name = "joint_threshold_indel"
    can_be_captured = True
    edits = True

    threshold: Probability = 0.5
    edit_threshold: Probability = 0.0
    max_post_edit_steps: Integer = Field(16, ge=0, le=MAX_POST_EDIT_STEPS)
    delete_token_id: Integer = Field(ge=0, lt=1 << 24)
    split_token_id: Integer = Field(ge=0, lt=1 << 24)

    def max_steps(self, open_slots: int) -> int:
        return open_slots + self.max_post_edit_steps + 1

    def initial_state(self, width: int, vocabulary: Vocabulary) -> dict[str, Tensor]:
        passes = width + MAX_POST_EDIT_STEPS + 2
        return {
            "inserted": torch.zeros(width, dtype=torch.bool),
            "late_passes": torch.zeros(1, dtype=torch.long),  # those with no original mask left
            "inputs": torch.full([passes, width], -1),
            "writes": torch.full([passes, width], vocabulary.size),
        }

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        state, mask = canvases.state, scores.vocabulary.mask_token_id
        assert mask is not None
        delete, split = parameters["delete_token_id"].long(), parameters["split_token_id"].long()
        original, budget = canvases.open & ~state["inserted"], parameters["max_post_edit_steps"]
        is_late = ~original.any(1, keepdim=True)
        late_passes = state["late_passes"] + is_late

        # Only fills are sampled. An edit takes the argmax, or the block would never settle.
        drawn, best = scores.proposal, scores.best
        tokens = drawn.tokens.where(canvases.open, best.tokens)
        confidence = drawn.confidence.where(canvases.open, best.confidence)
        # Any slot but an original mask may ask to be a mask again.
        mask_confidence = scores.spread((scores.mask_logit - scores.log_total).exp())
        remask = ~original & (mask_confidence > best.confidence)
        tokens, confidence = tokens.where(~remask, mask), mask_confidence.where(remask, confidence)

        # One fill more than there are inserted masks, so that the originals run out.
        least = (canvases.open & state["inserted"]).sum(1, keepdim=True) + 1
        fill = (ranks(confidence, canvases.open)[1] < least) | is_late
        fill |= confidence > parameters["threshold"]
        is_final = canvases.is_last | ((late_passes >= budget) & (fill | ~original).all(1, True))
        edit = (tokens != canvases.tokens) & (confidence > parameters["edit_threshold"])
        written = torch.where(canvases.open, fill | is_final, edit & ~canvases.pinned)

        tokens = _leave_cycle(canvases, scores, tokens, confidence, written & ~is_final)
        # Nothing may move once the canvas is final, nor to the left of a pinned slot.
        is_fixed = is_final | canvases.pinned.flip(1).cummax(1).values.flip(1)
        is_operation = (tokens == mask) | (tokens == delete) | (tokens == split)
        tokens = _best_word(scores, delete, split).where(is_fixed & is_operation, tokens)

        this_pass = torch.arange(state["inputs"].shape[1], device=tokens.device) == canvases.step
        now = this_pass[..., None]  # [n, passes, 1]
        state = state | {
            "late_passes": late_passes,
            "inputs": canvases.tokens[:, None].where(now, state["inputs"]),
            "writes": tokens[:, None].where(now & written[:, None], state["writes"]),
        }
        deleted, gaps = written & (tokens == delete), written & (tokens == split)
        edited = replace(canvases.write(written & ~gaps, tokens), state=state)
        edited = replace(edited, open=edited.open | (written & (tokens == mask)))
        return _shift(edited, deleted, gaps, mask).finish(is_final | ~written.any(1, keepdim=True))


def _leave_cycle(
    canvases: Canvases, scores: Scores, tokens: Tensor, confidence: Tensor, written: Tensor
) -> Tensor:
    """Breaks a loop: on an input seen before, the least confident change tries a new token."""
    seen = (canvases.state["inputs"] == canvases.tokens[:, None]).all(2).any(1, keepdim=True)
    chosen = canvases.best_open(-confidence, written & seen & (tokens != canvases.tokens))
    slot, writes = chosen.byte().argmax(1, keepdim=True), canvases.state["writes"]
    if not len(scores.logits):
        return tokens
    row = scores.spread(torch.arange(len(scores.logits), device=slot.device)).gather(1, slot)
    tried = writes.gather(2, slot[:, None].expand(-1, writes.shape[1], 1))[..., 0]
    logits = F.pad(scores.logits[row[:, 0]], [0, 1])  # the last column stands for "no write"
    may_mask = (~canvases.open | canvases.state["inserted"]).gather(1, slot)[:, 0]
    mask_logit = scores.mask_logit[row[:, 0]].where(may_mask, -torch.inf)
    logits[:, scores.vocabulary.mask_token_id] = mask_logit
    untried = logits.scatter_(1, tried, -torch.inf).max(1, keepdim=True)
    return untried.indices.where(chosen & (untried.values > -torch.inf), tokens)


def _best_word(scores: Scores, delete: Tensor, split: Tensor) -> Tensor:
    best = scores.spread(scores.logits.topk(3).indices)  # [n, width, 3]
    is_word = (best != delete[..., None]) & (best != split[..., None])
    return best.gather(2, is_word.byte().argmax(2, keepdim=True))[..., 0]


def _shift(canvases: Canvases, deleted: Tensor, gaps: Tensor, mask: int) -> Canvases:
    """Drops the deleted slots, puts a mask before each of `gaps`, and cuts or pads to the width."""
    width = deleted.shape[1]
    target = ((1 - deleted.long() + gaps).cumsum(1) - 1).where(~deleted, width).clamp(max=width)

    def moved(values: Tensor, fill: int) -> Tensor:
        return values.new_full([len(values), width + 1], fill).scatter_(1, target, values)[:, :-1]

    return replace(
        canvases,
        tokens=moved(canvases.tokens, mask),
        open=moved(canvases.open, True),
        state=canvases.state | {"inserted": moved(canvases.state["inserted"], True)},
        moved_to=target,
    )
