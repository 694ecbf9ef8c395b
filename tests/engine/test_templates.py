import random
import re

import pytest

from dllm_backend import RequestError
from support import families
from support.checkpoints import MASK
from support.engine import Engine, user
from support.oracle import decode, forward, grid


def test_the_bundled_model_fills_holes_across_blocks(bundled):
    template = "one hundred{{2}} million four hundred fifty{{1}} thousand{{3}} nine"
    (sample,) = bundled.one(user("spell 123456789"), template=template).samples
    assert sample.text == (
        "one hundred twenty three million four hundred fifty six thousand seven hundred eighty nine"
    )
    assert sample.finish_reason == "stop"
    assert (
        bundled.one(user("spell 123456789"), template=template, max_tokens=3)
        .samples[0]
        .finish_reason
        == "length"
    )


def test_a_template_is_a_pinned_seed(engine, sdar):
    encode = engine.build.tokenizer.encode
    seed = [*encode("ab"), MASK, MASK, *encode(" one ü!"), MASK, *encode("end")]
    pinned = [slot for slot, token in enumerate(seed) if token != MASK]
    answer = decode(sdar.model, [5, 6], len(seed), seed=seed, pinned=pinned, stops=())
    answer.check(engine.one([5, 6], template="ab{{2}} one ü!{{1}}end").samples[0].token_ids)


def test_its_text_stays_text_whatever_the_algorithm(tmp_path, llama):
    text = " <|end|> {x} {{y}} " * 4
    for folder, algorithms in (
        (families.llada22(tmp_path / "a").folder, ["joint_threshold", "joint_threshold_indel"]),
        (families.nemotron(tmp_path / "b").folder, ["fast_diffuser", "self_speculation"]),
        (llama.folder, ["jacobi"]),
    ):
        with Engine(folder) as engine:
            for algorithm in algorithms:
                output = engine.one([5], template="{{3}}" + text + "{{2}}.", algorithm=algorithm)
                assert text in output.samples[0].text and output.samples[0].text.endswith(".")


def test_under_full_attention_a_hole_sees_the_whole_template(tmp_path):
    checkpoint = families.llada(tmp_path)
    with Engine(checkpoint.folder) as engine:
        (sample,) = engine.one([5], template="{{1}}" + "0123456789" * 3, logprobs=0).samples
    tokens = [5, MASK, *sample.token_ids[1:]]
    expected = forward(checkpoint.model, tokens, grid(32, 32)).logits[0, 1].log_softmax(-1)
    assert sample.logprobs[0].logprob == pytest.approx(
        expected[sample.token_ids[0]].item(), abs=1e-4
    )


@pytest.mark.parametrize("template", ["no hole", "{{0}}", "{{999999999}}", "x" * 5000 + "{{1}}"])
def test_bad_templates(bundled, template):
    with pytest.raises(RequestError, match=r"template is|the answer needs 5001"):
        bundled.one("x", template=template)


def test_random_templates_come_back_with_their_text(bundled):
    """The expected form is built from the pieces, and not by parsing the template."""
    rng, answered = random.Random(0), 0
    texts = ["a", " one", "é世", "{", "}", "{{x}}", "{ {1}}", "<|end|>", "\n", " ", "{{-1}}", "\\"]
    for _ in range(150):
        pieces = rng.choices([*texts, 0, 1, 2, 3, 9], k=rng.randrange(1, 7))
        template = "".join(p if isinstance(p, str) else f"{{{{{p}}}}}" for p in pieces)
        widths = [piece for piece in pieces if isinstance(piece, int)]
        if not widths or 0 in widths:
            with pytest.raises(RequestError, match="template is"):
                bundled.one(user("spell 21"), template=template)
            continue
        (sample,) = bundled.one(user("spell 21"), template=template).samples
        form = "".join(re.escape(p) if isinstance(p, str) else ".*" for p in pieces)
        assert re.fullmatch(form, sample.text, re.S), template
        answered += 1
    assert answered > 50
