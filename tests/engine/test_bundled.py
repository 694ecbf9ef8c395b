from dllm_backend.settings import BUNDLED_MODEL
from support.engine import ask, user
from training.tasks import unseen_examples


def test_accuracy_and_parallelism_on_unseen_prompts(bundled):
    examples = unseen_examples(500)
    outputs = bundled.run([ask(user(prompt), max_tokens=32) for prompt in examples])
    right = sum(o.samples[0].text == a for o, a in zip(outputs, examples.values(), strict=True))
    per_pass = sum(len(o.samples[0].token_ids) for o in outputs) / sum(
        o.stats.passes for o in outputs
    )
    print(f"{right} of 500 right at {per_pass:.2f} tokens a pass")
    assert right >= 490
    assert per_pass >= 3


def test_a_grammar_that_admits_the_answer_costs_few_passes(bundled):
    examples = unseen_examples(100)
    free, guided = (
        bundled.run([ask(user(prompt), max_tokens=32, **grammar) for prompt in examples])
        for grammar in ({}, {"regex": "[a-z]+( [a-z]+)*"})
    )
    right = sum(o.samples[0].text == a for o, a in zip(guided, examples.values(), strict=True))
    share = sum(o.stats.passes for o in free) / sum(o.stats.passes for o in guided)
    print(f"{right} of 100 right at {share:.0%} of the tokens a pass")
    assert right >= 98
    assert share >= 0.7


def test_it_is_small_and_any_text_tokenizes(bundled):
    assert sum(file.stat().st_size for file in BUNDLED_MODEL.iterdir()) <= 5e6
    text, tokenizer = "Grüße, 世界 🌍\x00\t", bundled.build.tokenizer
    assert tokenizer.decode(tokenizer.encode(text)) == text
