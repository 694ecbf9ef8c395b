"""The slow, obvious decoder: no cache, no batch, and transformers' model for every pass."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from support.checkpoints import END, MASK, VOCAB

NEAR_TIE = 1e-4
MAX_RERUNS = 32


@dataclass
class Answer:
    """One run of a decoder, which makes its choices through `exceeds` and `argmax`."""

    tokens: list[int] = field(default_factory=list)
    passes: int = 0
    logprobs: list[torch.Tensor] = field(default_factory=list)  # [vocab] per token, when it settled
    steps: list[int] = field(default_factory=list)
    ties: list[int] = field(default_factory=list)  # how many tokens were final at each near-tie
    flipped: tuple[int, ...] = ()  # the near-ties, by index, that this run decides the other way
    rerun: Callable[..., "Answer"] | None = None

    @property
    def first_tie(self):
        """Log-probabilities from this token on may differ even where the tokens agree."""
        return self.ties[0] if self.ties else None

    def check(self, tokens):
        """Every token must match a run of the decoder. Only a near-tie may go either way."""
        reruns = itertools.islice(self._reruns_towards(tokens), MAX_RERUNS)
        if tokens != self.tokens and not any(tokens == other.tokens for other in reruns):
            assert tokens == self.tokens, f"near-ties at {self.ties} do not explain the difference"

    def _reruns_towards(self, tokens):
        """Each flips one more near-tie, at or before the first token that differs."""
        runs = [self]
        for run in runs:
            first_unflipped = run.flipped[-1] + 1 if run.flipped else 0
            for index in reversed(range(first_unflipped, len(run.ties))):
                if run.tokens[: run.ties[index]] == tokens[: run.ties[index]]:
                    runs.append(self.rerun(flipped=(*run.flipped, index)))
                    yield runs[-1]

    def flips(self, margin):
        """Whether a choice that was won by this margin goes the other way in this run."""
        if margin < NEAR_TIE:
            self.ties.append(len(self.tokens))
            return len(self.ties) - 1 in self.flipped
        return False

    def exceeds(self, value, threshold):
        return bool(value > threshold) != self.flips(abs(value - threshold))

    def argmax(self, values):
        values, order = torch.as_tensor(values).sort(descending=True, stable=True)
        rank = 0
        while rank + 1 < len(order) and self.flips(values[0] - values[rank + 1]):
            rank += 1
        return int(order[rank])


def rerunnable(decoder):
    """For a decoder that takes `flipped`, so that `Answer.check` can run it again."""

    @functools.wraps(decoder)
    def run(*arguments, **options):
        answer = decoder(*arguments, **options)
        answer.rerun = functools.partial(decoder, *arguments, **options)
        return answer

    return run


def check_all(answers, outputs):
    for answer, tokens in zip(answers, outputs, strict=True):
        answer.check(tokens)
    # Callers compare log-probabilities only up to the first near-tie, so those must be rare.
    assert sum(bool(answer.ties) for answer in answers) <= len(answers) // 4


def random_prompt(length, seed):
    return random.Random(seed).choices(range(5, VOCAB), k=length)


def forward(model, tokens, sees, **options):
    """`sees[i, j]` says whether position i attends to position j."""
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
    return model(torch.tensor([tokens]), attention_mask=mask, use_cache=False, **options)


def grid(length, block, offset=0):
    blocks = (torch.arange(length) + offset) // block
    return blocks[None, :] <= blocks[:, None]


@rerunnable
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
    flipped=(),
):
    """`low_confidence` on a grid, or `joint_threshold` if there is an edit threshold."""
    answer = Answer(flipped=flipped)
    first = len(prompt)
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

            waiting = sorted(is_open)
            chosen = {p for p in waiting if answer.exceeds(best_logprob[p].exp(), threshold)}
            if step == max_steps:
                chosen = set(is_open)
            elif is_open and not chosen:
                chosen = {waiting[answer.argmax(best_logprob[waiting])]}
            if edit_threshold is not None and full_passes <= max_post_edit_steps:
                for p in set(slots) - is_open:
                    would_change = p - first not in pinned and best[p] != tokens[p]
                    if would_change and answer.exceeds(best_logprob[p].exp(), edit_threshold):
                        chosen.add(p)
            for p in chosen:
                tokens[p], settled[p] = answer.argmax(logprobs[p]), (logprobs[p], step)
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


@rerunnable
def decode_layout(
    model,
    prompt,
    max_tokens,
    *,
    block,
    context,
    choose,
    shift=False,
    seeded=False,
    offset=0,
    flipped=(),
):
    """The other layouts. `choose` takes the open slots' log-probabilities by position, the step
    and the number of masks that the canvas began with, and names the slots to settle.
    """
    answer = Answer(flipped=flipped)
    total = len(prompt) + max_tokens
    while len(answer.tokens) < max_tokens:
        tokens = prompt + answer.tokens
        start = len(tokens)
        end = start + block - ((start + offset) % block if context == "grid" else 0)
        end = min(end, total) if context == "full" else end
        settled = {}
        if seeded and (context == "causal" or start % block == 0):
            sees = grid(start, block if context == "grid" else 1)
            settled[start] = _logprobs(model, tokens, sees)[-1]
            tokens.append(answer.argmax(settled[start]))
        masks = end - len(tokens)
        tokens += [MASK] * ((total if context == "full" else end) - len(tokens))
        sees = grid(len(tokens), {"grid": block, "causal": 1, "full": 10**6}[context], offset)
        sees[start:] = True
        step = 0
        while is_open := [p for p in range(start, end) if p not in settled]:
            logprobs = _logprobs(model, tokens, sees)
            for p in choose(answer, {p: logprobs[p - shift] for p in is_open}, step, masks):
                settled[p] = logprobs[p - shift]
                tokens[p] = answer.argmax(settled[p])
            step += 1
        answer.tokens += tokens[start : min(end, total)]
        answer.logprobs += [settled[p] for p in range(start, min(end, total))]
    return answer


def _logprobs(model, tokens, sees):
    logprobs = forward(model, tokens, sees).logits[0].log_softmax(-1)
    return logprobs.index_fill(1, torch.tensor(MASK), -torch.inf)


@rerunnable
def decode_causal(model, prompt, max_tokens, flipped=(), **options):
    answer = Answer(flipped=flipped)

    def choose(_, scores):
        answer.tokens.append(token := answer.argmax(scores[0]))
        return scores.index_fill(1, torch.tensor(token), torch.inf)

    output = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=max_tokens,
        do_sample=False,
        logits_processor=[choose],
        output_logits=True,
        return_dict_in_generate=True,
        attention_mask=torch.ones(1, len(prompt)),
        **options,
    )
    assert answer.tokens == output.sequences[0, len(prompt) :].tolist()
    answer.logprobs = [logits[0].log_softmax(-1) for logits in output.logits]
    return answer
