import pytest

from dllm_backend import StartupError
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.plugin import Algorithm, Family
from support import checkpoints
from support.engine import Engine, ask
from support.oracle import decode
from support.server import ROOT

FAMILY = """
from dllm_backend.plugin import Family, Layout

class Blocky(Family):
    name = "Blocky"
    architectures = ("BlockyForCausalLM",)
    layouts = {"masks": Layout("grid")}
    block_size = 4
    mask_token_id = 1
"""


def test_a_dense_family_from_a_package(tmp_path, monkeypatch):
    (tmp_path / "blocky/inner").mkdir(parents=True)
    for name, text in (("__init__.py", ""), ("inner/__init__.py", ""), ("inner/family.py", FAMILY)):
        (tmp_path / "blocky" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = checkpoints.build(
        tmp_path / "model", "Llama", {"architectures": ["BlockyForCausalLM"]}
    )
    with Engine(checkpoint.folder, plugins=["blocky"]) as engine:
        (tokens,) = engine.tokens([ask([5, 6, 7], max_tokens=9)])
    decode(checkpoint.model, [5, 6, 7], 9).check(tokens)


@pytest.mark.parametrize(
    ("module", "text", "named"),
    [
        ("broken", "1 / 0", "plugin broken can't be imported: ZeroDivisionError"),
        (
            "twin",
            "from dllm_backend.plugin import Algorithm\nclass A(Algorithm): name = 'jacobi'",
            "plugin twin takes the name 'jacobi'",
        ),
    ],
)
def test_a_broken_plugin_is_named(tmp_path, monkeypatch, module, text, named):
    (tmp_path / f"{module}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartupError, match=named):
        PluginCatalog([module]).find(Algorithm)


def test_the_docs_name_each_family_and_algorithm():
    catalog, docs = PluginCatalog(), (ROOT / "docs/models.md").read_text()
    assert not [name for name in catalog.find(Family) | catalog.find(Algorithm) if name not in docs]


TYPED = """
from dllm_backend.plugin import Algorithm

class Typed(Algorithm):
    name = "typed"
    strides: list[int] = [1]
    stride: int | None = None
    more: dict[str, int] = {}

    def step(self, canvases, scores, parameters):
        stride = self.strides[0] if parameters["stride"] is None else parameters["stride"][:, :1]
        return canvases.settle(canvases.open.cumsum(1) <= stride, scores.proposal.tokens)
"""


def test_an_algorithms_fields_may_have_any_type(sdar, tmp_path, monkeypatch):
    (tmp_path / "typed.py").write_text(TYPED)
    monkeypatch.syspath_prepend(tmp_path)
    given = [{}, {"strides": [2]}, {"stride": 4}]
    with Engine(sdar.folder, plugins=["typed"], algorithm="typed", overlap=False) as engine:
        outputs = engine.run([ask([5] * 4, max_tokens=4, ignore_eos=True, **own) for own in given])
    assert [output.stats.passes for output in outputs] == [4, 2, 1]


STATEFUL = """
import torch
from dllm_backend.plugin import Algorithm

class Stateful(Algorithm):
    name = "stateful"
    stride: int = 1
    drifts: bool = False

    def initial_state(self, width, vocabulary):
        return {"stride": torch.tensor([self.stride])}

    def step(self, canvases, scores, parameters):
        due = canvases.open.cumsum(1) <= canvases.state["stride"]
        after = canvases.settle(due, scores.proposal.tokens)
        after.state["stride"] = after.state["stride"] + (0.5 if self.drifts else 0)
        return after
"""


@pytest.mark.parametrize("overlap", [False, True])
def test_a_state_starts_from_its_own_requests_parameters(sdar, tmp_path, monkeypatch, overlap):
    (tmp_path / "stateful.py").write_text(STATEFUL)
    monkeypatch.syspath_prepend(tmp_path)
    given = [{"stride": 1}, {"stride": 2}, {"stride": 4}, {"drifts": True}]
    with Engine(sdar.folder, plugins=["stateful"], algorithm="stateful", overlap=overlap) as engine:
        *outputs, drifted = engine.run(
            [ask([5] * 4, max_tokens=8, ignore_eos=True, logprobs=0, **own) for own in given]
        )
    assert [max(entry.step for entry in o.samples[0].logprobs) for o in outputs] == [4, 2, 1]
    assert drifted.code == "INTERNAL"  # and not a state that is silently rounded


PROCESSOR = """
from dllm_backend.logits_processors.base import LogitsProcessor
from dllm_backend.validation import Fields

class Favourite(LogitsProcessor):
    name = "favourite"
    num_columns = 1

    class Parameters(Fields):
        favourite: int | None = None

    @classmethod
    def sizes_for(cls, request, vocab_size):
        return None if request.parameters.favourite is None else ()

    def __init__(self, sizes, max_sequences, device):
        pass

    def join(self, slot, columns, request):
        columns[:] = request.parameters.favourite

    def apply(self, logits, columns, step):
        logits.scatter_(1, step.slots.repeat(columns), 50.0)
"""


def test_a_logits_processor_is_one_file(sdar, tmp_path, monkeypatch):
    (tmp_path / "favourite.py").write_text(PROCESSOR)
    monkeypatch.syspath_prepend(tmp_path)
    given = [{"favourite": 20}, {"favourite": 30, "logit_bias": {"31": 100}}, {}]
    with Engine(sdar.folder, plugins=["favourite"]) as engine:
        first, second, plain = engine.tokens([ask([5] * 4, max_tokens=6, **own) for own in given])
    assert (first, second) == ([20] * 6, [31] * 6)
    decode(sdar.model, [5] * 4, 6).check(plain)
