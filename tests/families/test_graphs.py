"""The life of CUDA graphs, and what must never happen while serving, on the stand-in."""

import gc
import time
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dllm_backend import LLM, Settings, StartupError, load
from dllm_backend.engine import loading
from dllm_backend.kernels.recorder import CudaRecorder
from dllm_backend.workers import graphs, padded
from dllm_backend.workers.worker import ThreadedWorker
from dllm_client.protocol.limits import LISTED_TOKENS
from load.standin import cuda_path, kernels
from load.standin.replay import ReplayRecorder
from support import families
from support.cases import requests_for
from support.engine import Engine, ask
from support.oracle import decode, random_prompt

SMALL = {"max_batch_tokens": 96, "max_running_requests": 3}


@pytest.fixture
def activity(monkeypatch):
    monkeypatch.setattr(graphs, "STEPS_BEFORE_CAPTURE", 1)
    with cuda_path() as activity:
        yield activity


@pytest.fixture
def recorders(monkeypatch):
    """Every recorder that is made."""
    made = []

    def note(recorder, *arguments, initialize=ReplayRecorder.__init__):
        initialize(recorder, *arguments)
        made.append(recorder)

    monkeypatch.setattr(ReplayRecorder, "__init__", note)
    return made


def count_graphs(recorders):
    return sum(recorder.num_graphs for recorder in recorders)


def check_answer(engine, sdar, width=4, prompt=(5,)):
    output = engine.one(list(prompt), max_tokens=6, diffusion_canvas_length=width)
    decode(sdar.model, list(prompt), 6, block=width).check(output.samples[0].token_ids)


def test_the_stand_in_fails_if_a_graph_is_destroyed_while_others_live():
    recorder, x = ReplayRecorder(), torch.ones(1)
    first, second = (recorder.record(lambda: [x + 1]) for _ in range(2))
    del second
    gc.collect()
    assert first()[0] == 2  # its recorder still holds it
    recorder._graphs.pop()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        first()


def test_when_there_are_too_many_all_go_together_and_capturing_goes_on(
    sdar, recorders, activity, monkeypatch
):
    with Engine(sdar.folder, block_size=32, **SMALL) as engine:
        held = engine.worker.executor.graphs
        monkeypatch.setattr(graphs, "MAX_GRAPHS", max_graphs := len(held.replays) + 3)
        for width in [*range(1, 14), 32]:
            replays, passes = activity.replays, engine.stats.forward_passes_total
            check_answer(engine, sdar, width)
            assert activity.replays - replays == engine.stats.forward_passes_total - passes
            assert 0 < count_graphs(recorders) <= max_graphs


def test_only_shapes_without_prompt_rows_are_captured_while_serving(sdar, activity):
    with Engine(sdar.folder, **SMALL) as engine:
        before = set(engine.worker.executor.graphs.replays)
        for length in (24, 40, 56, 72):
            engine.one(random_prompt(length, length), max_tokens=4, algorithm="factor")
        assert [shape.rows for shape in engine.worker.executor.graphs.replays.keys() - before] == [
            4
        ]


def test_lack_of_memory_never_ends_capturing(sdar, activity, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "STEPS_BEFORE_RETRY", 2)
    with (
        mock.patch.object(ReplayRecorder, "_capture", side_effect=torch.OutOfMemoryError),
        Engine(sdar.folder, **SMALL) as engine,
    ):
        assert caplog.text.count("could not capture") > graphs.MAX_FAILURES
        assert "no more will be tried" not in caplog.text
    with Engine(sdar.folder, **SMALL) as engine:
        (held := engine.worker.executor.graphs).clear()
        with mock.patch.object(ReplayRecorder, "_capture", side_effect=torch.OutOfMemoryError):
            check_answer(engine, sdar)
        assert not held.replays
        check_answer(engine, sdar)
        assert held.replays


def test_a_replay_that_differs_from_the_eager_step_ends_graphs(sdar, activity, monkeypatch, caplog):
    def loses_a_kernel(recorder, work, capture=ReplayRecorder._capture):
        replay = capture(recorder, work)
        recorded = recorder._graphs[-1].kernels
        recorded.remove(next(k for k in recorded if k.name == "dllm::rms_norm"))
        for kernel in recorded:  # as memory that graphs share would be
            for output in kernel.inputs if kernel.name == "aten::copy_" else ():
                output.zero_()
        return replay

    monkeypatch.setattr(ReplayRecorder, "_capture", loses_a_kernel)
    with Engine(sdar.folder, fallbacks=1, **SMALL) as engine:
        replays = activity.replays
        check_answer(engine, sdar)
    assert activity.replays == replays and "without CUDA graphs, since a replay" in caplog.text


def test_only_a_step_that_captures_a_graph_is_left_untimed(sdar, activity):
    seen = []

    def watch(engine):
        def launch(*arguments, launch=engine.worker.launch):
            graphs = engine.worker.executor.graphs
            before, read = graphs.captures, launch(*arguments)
            seen.append((graphs.captures > before, read().is_timed))
            return read

        engine.worker.launch = launch

    with (
        mock.patch.object(padded.PaddedExecutor, "_usual_shapes", return_value=[]),
        Engine(sdar.folder, prepare=watch, **SMALL) as engine,
    ):
        engine.tokens([ask([5] * 4, max_tokens=24, threshold=1, ignore_eos=True)])
    assert set(seen) == {(True, False), (False, True)}


def test_closing_an_llm_frees_its_graphs(sdar, recorders, activity):
    with LLM(sdar.folder, kernels="untuned", **SMALL):
        assert count_graphs(recorders)
    assert not count_graphs(recorders)


def test_the_warm_up_has_the_users_stall_timeout_and_capturing_has_none(activity, monkeypatch):
    def slowly(function):
        return lambda *arguments: time.sleep(1.5) or function(*arguments)

    settings = Settings(stall_timeout=1, request_timeout=0.001, kernels="untuned", **SMALL)
    monkeypatch.setattr(
        padded.PaddedExecutor,
        "capture_usual_shapes",
        slowly(padded.PaddedExecutor.capture_usual_shapes),
    )
    assert load(settings)[0].executor.graphs.replays
    # It launches nothing, which would then run beside the next test.
    monkeypatch.setattr(ThreadedWorker, "launch", slowly(lambda *_: dict))
    with pytest.raises(StartupError, match="warm-up"):
        load(settings)


@pytest.mark.parametrize(
    ("make", "quantization"),
    [(families.llada2, "none"), (families.llada2, "int4"), (families.diffusion_gemma, "none")],
)
def test_every_kernel_that_serves_was_compiled_and_checked_at_start_up(
    tmp_path, activity, make, quantization
):
    """Triton's own binder says which launches would share a compiled kernel."""
    backend, variants, binders = make_backend(GPUTarget("cuda", 90, 32)), set(), {}

    def note(kernel, *arguments, grid, warmup, **options):
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
        variants.add((kernel.__name__, repr(binders[kernel](*arguments, **options)[1:])))

    for operator, plain in kernels.PLAIN.items():
        operator._backend_fns[None] = lambda *a, o=operator, f=plain: (o._init_fn(*a), f(*a))[1]
    settings = {"max_batch_tokens": 160, "max_running_requests": 6, "dtype": "bfloat16"}
    settings |= {"quantization": quantization, "cuda_graphs": False, "overlap": True}
    checked, warm_up = set(), loading._warm_up
    with (
        mock.patch.object(JITFunction, "run", note),
        mock.patch.object(loading, "_warm_up", lambda *a: checked.update(variants) or warm_up(*a)),
        Engine(make(tmp_path).folder, **settings) as engine,
    ):
        requests = requests_for(make.__name__)
        engine.tokens([*requests[:2], *requests[-3:], ask(random_prompt(150, 0), max_tokens=2)])
    assert len({name for name, _ in checked}) >= 9 and variants == checked


def test_the_longest_records_of_a_full_batch_keep_their_graph(sdar, activity):
    listed = list(range(5, 5 + LISTED_TOKENS))
    options = {"logit_bias": dict.fromkeys(map(str, range(5, 400)), 0.1), "max_tokens": 4}
    options |= {"logprob_token_ids": listed, "diffusion_constrained": True, "min_tokens": 4}
    options |= {"stop_token_ids": listed[:200], "repetition_penalty": 1.1}
    with (
        mock.patch.object(padded.PaddedExecutor, "_usual_shapes", return_value=[]),
        Engine(sdar.folder, max_batch_tokens=1024, max_model_len=16) as engine,
    ):
        engine.tokens([ask([5], **options)] * 128)
    shapes = engine.worker.executor.graphs.replays
    assert 128 in [group.records for shape in shapes for group in shape.groups]


@pytest.mark.parametrize("is_left_open", [False, True])
def test_a_failed_capture_costs_the_pool_only_if_torch_left_it_recording(is_left_open):
    """torch's CUDA calls are mocks here, so this shows only what the recorder asks of them."""
    cuda, private = mock.MagicMock(), mock.MagicMock()
    cuda.graph_pool_handle.side_effect = range(9)
    private._cuda_endAllocateToPool.side_effect = None if is_left_open else RuntimeError
    with mock.patch("dllm_backend.kernels.recorder.torch", mock.Mock(cuda=cuda, _C=private)):
        (recorder := CudaRecorder()).record(list)
        with pytest.raises(torch.OutOfMemoryError):
            recorder.record(mock.Mock(side_effect=[[], torch.OutOfMemoryError]))
        recorder.record(list)
        assert not cuda.CUDAGraph().reset.called
        recorder.close()
    assert [call.args[1] for call in cuda.graph.call_args_list] == [0, 0, int(is_left_open)]
    assert cuda.CUDAGraph().reset.call_count == 3
