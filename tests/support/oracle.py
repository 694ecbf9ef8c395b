"""The slow, obvious decoder: no cache, no batch, and transformers' model for every pass."""

import random
from dataclasses import dataclass, field

import torch

from support.checkpoints import END, MASK, VOCAB

NEAR_TIE = 1e-4


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    passes: int = 0
    first_tie: int | None = None  # tokens from here on hang on a near-tie
    logprobs: list[torch.Tensor] = field(default_factory=list)  # [vocab] a token, when it settled
    steps: list[int] = field(default_factory=list)

    def check(self, tokens):
        assert tokens[: self.first_tie] == self.tokens[: self.first_tie]

    def note_margin(self, margin):
        if margin < NEAR_TIE and self.first_tie is None:
            self.first_tie = len(self.tokens)

    def note_choice(self, values):
        if len(values) > 1:
            best, second = torch.as_tensor(values).topk(2).values.tolist()
            self.note_margin(best - second)


def check_all(answers, outputs):
    for answer, tokens in zip(answers, outputs, strict=True):
        answer.check(tokens)
    assert sum(answer.first_tie is not None for answer in answers) <= len(answers) // 4


def random_prompt(length, seed):
    return random.Random(seed).choices(range(5, VOCAB), k=length)


def forward(model, tokens, sees, **options):
    """`sees[i, j]` says whether position i attends to position j."""
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
    return model(torch.tensor([tokens]), attention_mask=mask, use_cache=False, **options)


def grid(length, block, offset=0):
    blocks = (torch.arange(length) + offset) // block
    return blocks[None, :] <= blocks[:, None]


def decode(
    model,
    prompt,
    max_tokens,
    *,
    block=4,
    threshold=0.95,
    stops=(END,),
    min_tokens=0,
    max_steps=None,
    seed=(),
    pinned=(),
    allowed=None,
    read_only=False,
    edit_threshold=None,
    max_post_edit_steps=16,
    steer=None,
):
    """`low_confidence` on a grid, or `joint_threshold` if there is an edit threshold."""
    answer, first = Answer(), len(prompt)
    while len(answer.tokens) < max_tokens:
        tokens = prompt + answer.tokens
        reach = first + len(seed) if read_only and seed else len(tokens) + 1
        slots = range(len(tokens), -(-reach // block) * block)
        given = {first + i: token for i, token in enumerate(seed)}
        tokens += [given.get(p, MASK) for p in slots]
        is_open = {p for p in slots if tokens[p] == MASK}
        settled, step, full_passes = {}, 0, 0
        while True:
            fed = [
                given[p] if p - first in pinned and p in slots else t for p, t in enumerate(tokens)
            ]
            logits = forward(model, fed, grid(len(fed), block)).logits[0]
            if allowed:
                logits[:, [t for t in range(logits.shape[1]) if t not in allowed]] = -torch.inf
            logits[: first + min_tokens, list(stops)] = -torch.inf
            for p in slots if steer else ():
                written = [tokens[q] for q in range(first, p) if q not in is_open]
                steer(logits[p], [token for token in written if token not in stops])
            logprobs = logits.log_softmax(-1)
            logprobs[:, MASK] = -torch.inf
            best_logprob, best = logprobs.max(-1)
            step += 1
            full_passes += not is_open
            for p in slots if step == 1 else ():
                settled[p] = (logprobs[p], 0)

            chosen = {p for p in is_open if best_logprob[p].exp() > threshold}
            for p in is_open:
                answer.note_margin(abs(best_logprob[p].exp() - threshold))
            if step == max_steps:
                chosen = set(is_open)
            elif is_open and not chosen:
                answer.note_choice([best_logprob[p] for p in is_open])
                chosen = {max(sorted(is_open), key=lambda p: best_logprob[p])}
            if edit_threshold is not None and full_passes <= max_post_edit_steps:
                for p in set(slots) - is_open:
                    if p - first not in pinned and best[p] != tokens[p]:
                        answer.note_margin(abs(best_logprob[p].exp() - edit_threshold))
                        chosen |= {p} if best_logprob[p].exp() > edit_threshold else set()
            for p in chosen:
                answer.note_choice(logprobs[p])
                tokens[p], settled[p] = int(best[p]), (logprobs[p], step)
            is_open -= chosen
            if step == max_steps or not (is_open if edit_threshold is None else chosen):
                break

        answer.passes += step
        for p in slots[: max_tokens - len(answer.tokens)]:
            answer.tokens.append(tokens[p])
            answer.logprobs.append(settled[p][0])
            answer.steps.append(settled[p][1])
            if tokens[p] in stops and not read_only:
                return answer
        if read_only:
            break
    return answer


def decode_layout(
    model, prompt, max_tokens, *, block, context, choose, shift=False, seeded=False, offset=0
):
    """The other layouts. `choose` takes the open slots' log-probabilities by position, the step
    and the number of masks that the canvas began with, and names the slots to settle.
    """
    answer, total = Answer(), len(prompt) + max_tokens
    while len(answer.tokens) < max_tokens:
        tokens = prompt + answer.tokens
        start = len(tokens)
        end = start + block - ((start + offset) % block if context == "grid" else 0)
        end = min(end, total) if context == "full" else end
        settled = {}
        if seeded and (context == "causal" or start % block == 0):
            sees = grid(start, block if context == "grid" else 1)
            settled[start] = _logprobs(model, tokens, sees)[-1]
            answer.note_choice(settled[start])
            tokens.append(int(settled[start].argmax()))
        masks = end - len(tokens)
        tokens += [MASK] * ((total if context == "full" else end) - len(tokens))
        sees = grid(len(tokens), {"grid": block, "causal": 1, "full": 10**6}[context], offset)
        sees[start:] = True
        step = 0
        while is_open := [p for p in range(start, end) if p not in settled]:
            logprobs = _logprobs(model, tokens, sees)
            for p in choose(answer, {p: logprobs[p - shift] for p in is_open}, step, masks):
                settled[p] = logprobs[p - shift]
                answer.note_choice(settled[p])
                tokens[p] = int(settled[p].argmax())
            step += 1
        answer.tokens += tokens[start : min(end, total)]
        answer.logprobs += [settled[p] for p in range(start, min(end, total))]
    return answer


def _logprobs(model, tokens, sees):
    logprobs = forward(model, tokens, sees).logits[0].log_softmax(-1)
    return logprobs.index_fill(1, torch.tensor(MASK), -torch.inf)


def decode_causal(model, prompt, max_tokens, **options):
    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=max_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        attention_mask=torch.ones(1, len(prompt)),
        **options,
    )
    answer = Answer()
    for token, logits in zip(output.sequences[0, len(prompt) :], output.logits, strict=True):
        answer.note_choice(logits[0])
        answer.tokens.append(int(token))
        answer.logprobs.append(logits[0].log_softmax(-1))
    return answer
