"""Checks for a fused sampler. Which tokens may be drawn is taken from transformers."""

import torch
import transformers

from dllm_backend.kernels.sampling import gumbel, scramble

# temperature, top_p, top_k, min_p
RULES = [
    (0, 0.5, 3, 0),
    (1, 1, 0, 0),
    (0.7, 0.9, 0, 0),
    (1, 0.999, 0, 0),
    (1, 1e-6, 0, 0),
    (2, 1, 1, 0),
    (1.5, 1, 50, 0),
    (1, 1, 0, 0.1),
    (1.3, 0.8, 40, 0.02),
]


def random_logits(rows, size):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(size))


def run(sample, device, logits, mask_logit, rules, sampled_confidence=True):
    rules = [(*rule, sampled_confidence) for rule in rules]
    keys = scramble(torch.arange(len(logits), dtype=torch.int32))
    inputs = logits, mask_logit, torch.tensor(rules, dtype=torch.float32), keys
    return keys, *(x.cpu() for x in sample(*(x.to(device) for x in inputs)))


def check_greedy(sample, device):
    logits, mask_logit = random_logits(7, 5003) * 5, torch.tensor([19.0] + [-torch.inf] * 6)
    logits[1, :4500] = -torch.inf
    logits[2, [4100, 30, 2078]] = 99  # a tie goes to the first
    logits[3, -1] = 50
    logits[4, 77], logits[5], logits[6, 9] = torch.nan, torch.nan, torch.inf
    _, tokens, confidence, log_total, _ = run(sample, device, logits, mask_logit, [RULES[0]] * 7)
    whole = torch.cat([logits, mask_logit[:, None]], 1)[:4]
    assert tokens[:4].tolist() == logits[:4].argmax(1).tolist()
    torch.testing.assert_close(log_total[:4], whole.logsumexp(1))
    torch.testing.assert_close(confidence[:4], whole.softmax(1)[:, :-1].amax(1))
    assert not log_total[4:].isfinite().any() and ((tokens >= 0) & (tokens < 5003)).all()
    _, tokens, _, log_total, _ = run(sample, device, logits, mask_logit, [RULES[-1]] * 7)
    assert not log_total[4:].isfinite().any() and ((tokens >= 0) & (tokens < 5003)).all()


def check_sampled(sample, device, size, spread):
    logits = random_logits(len(RULES), size) * spread
    logits[:, 1] = -torch.inf
    keys, *draw = run(sample, device, logits, logits[:, 1].clone(), RULES)
    tokens, confidence, log_total, floor = draw
    torch.testing.assert_close(log_total, logits.logsumexp(1))
    _, same, own, _, _ = run(sample, device, logits, logits[:, 1].clone(), RULES, False)
    assert same.tolist() == tokens.tolist()
    expected = logits.softmax(1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(own, expected, atol=0, rtol=1e-3)
    for row, (temperature, top_p, top_k, min_p) in enumerate(RULES):
        scaled, noise = logits[row, None].double(), 0
        if temperature:
            warpers = [
                transformers.TemperatureLogitsWarper(float(temperature)),
                transformers.TopKLogitsWarper(top_k or size),
                transformers.TopPLogitsWarper(top_p),
                transformers.MinPLogitsWarper(min_p),
            ]
            scaled = transformers.LogitsProcessorList(warpers)(None, scaled)
            noise = gumbel(keys[row, None], size)
        assert tokens[row] == (scaled + noise).argmax()
        tempered = (logits[row].double() / (temperature or 1)).softmax(0)
        kept, right = logits[row] >= floor[row], scaled[0] > -torch.inf
        torch.testing.assert_close(tempered[kept].sum(), tempered[right].sum(), atol=0, rtol=1e-3)
        expected = scaled.softmax(1)[0, tokens[row]].float()
        torch.testing.assert_close(confidence[row], expected, atol=0, rtol=1e-3)
