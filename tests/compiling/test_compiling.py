"""Each Triton kernel compiles for A100, Ada and H100 cards, at the real families' shapes.

Every kernel that is compiled for the H100 is also screened for a race with its matmuls.
"""

import re
from unittest import mock

import pytest
import torch

from dllm_backend.kernels.attention.layer import Attention, Heads
from dllm_backend.kernels.cuda import experts, matmul, rowwise
from dllm_backend.kernels.cuda.experts import TiledExperts
from dllm_backend.kernels.linear import make_head, make_linear
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.linear.quantized import stack
from dllm_backend.kernels.mixture.router import ByExpert, Router, Routes, RoutingRule
from dllm_backend.kernels.residual import AddParts, BranchScales, JoinBranches, Sandwich
from dllm_backend.kernels.rowwise import Gate, RmsNorm
from dllm_backend.kernels.sampling import NoiseKeys, Sampler
from dllm_backend.kernels.tempering import Softcap, Tempering
from dllm_backend.workers.canvas_kernels import CanvasKernels
from support import hazards
from support.compiling import compiled_for
from support.kernels import Unchecked, built
from support.matrices import LAYOUTS, random_weight

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one program may have
# heads, key heads, head size
HEADS = {
    "SDAR-1.7B": (16, 8, 128),
    "SDAR-8B": (32, 8, 128),
    "LLaDA-8B": (32, 32, 128),
    "Dream": (28, 4, 128),
    "SmolLM2": (9, 3, 64),
    "DiffusionGemma, sliding": (16, 8, 256),
    "DiffusionGemma, global": (16, 2, 512),
}
VALUES = {"DiffusionGemma, sliding": "normed", "DiffusionGemma, global": "normed keys"}


@pytest.fixture(params=SHARED_BYTES)
def compiled(request):
    with compiled_for(request.param) as kernels:
        yield kernels


@pytest.fixture
def for_hopper():
    with compiled_for(90) as kernels:
        yield kernels


def races(kernel):
    if "wgmma" not in kernel.asm["ptx"]:
        return []
    instructions = hazards.in_running_order(hazards.disassemble(kernel.asm["cubin"]))
    assert any("GMMA" in own for own in instructions), "the screen can't read this disassembly"
    return hazards.racing_writes(instructions)


def check(kernels, num_launches):
    """The count shows that no call of the test went to torch, and so escaped these checks."""
    assert len(kernels) == num_launches
    for kernel in kernels:
        assert f"sm_{kernel.capability}" in kernel.asm["ptx"]
        assert kernel.shared_bytes <= SHARED_BYTES[kernel.capability], kernel.name
        assert kernel.spilled_bytes == 0 or kernel.capability != 90, kernel.name
        assert not races(kernel), kernel.name


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def longs(*shape):
    return torch.empty(shape, dtype=torch.long)


def gpu():
    return Unchecked(dtype=torch.bfloat16)


def ours(operation, rows, every):
    """Our own candidates for that many rows, or only the default."""
    kernels = [kernel for name, kernel in built(operation, rows).items() if "torch" not in name]
    return kernels if every else kernels[:1]


def run_trial(operation, every=False):
    """Returns how many candidates it ran."""
    candidates = ours(operation, 1, every)
    for kernel in candidates:
        operation.trials(operation.row_classes[0])[0].run(kernel)
    return len(candidates)


@pytest.mark.parametrize("family", HEADS)
def test_attention_and_rotation(compiled, request, family):
    heads, kv_heads, size = HEADS[family]
    gain, values = torch.ones(heads + kv_heads, size).bfloat16(), VALUES.get(family, "raw")
    own = Heads(
        heads, kv_heads, size, size // 2, 0.1, 1024 * ("sliding" in family), gain, values=values
    )
    every = request.node.callspec.params["compiled"] == 90
    num_candidates = run_trial(Attention(gpu(), 0, own), every)
    assert num_candidates >= (2 if every else 1)
    check(compiled, 2 * num_candidates)  # each rotates, and then attends
    if every:
        default = compiled[1].asm
        assert "wgmma.mma_async" in default["ptx"] and "mma.sync" not in default["ptx"]
        # The keys and the values each have three buffers, so two fill while one is read.
        assert (
            len(re.findall(r"local_alloc : \(\) -> !ttg.memdesc<3x\d+x\d+xbf16", default["ttgir"]))
            == 2
        )


def norm_of(size):
    return RmsNorm(gpu(), half(size), 1e-6)


def gated(size, inputs):
    return Neighbours(norm_of(inputs), Gate(gpu(), size))


@pytest.mark.parametrize(("hidden", "fused", "mlp"), [(2048, 4096, 6144), (3584, 4608, 18944)])
def test_a_layers_other_kernels(compiled, hidden, fused, mlp):
    x, norm, around = half(4, hidden), norm_of(hidden), gated(mlp, hidden)
    make_linear(gpu(), half(fused, hidden), half(fused), Neighbours(norm))(x)
    make_linear(gpu(), half(2 * mlp, hidden), None, around)(half(16, hidden))
    make_linear(gpu(), half(hidden, mlp), None, Neighbours(adds=True))(half(4, mlp), x)
    norm(x)
    around.gate(half(4, 2 * mlp))
    check(compiled, 5)


def routes_of(rows, experts):
    by_expert = ByExpert(longs(experts).int(), longs(experts, rows).int())
    return Routes(longs(rows, 8), torch.empty(rows, 8), by_expert)


def run_experts(gate_up, down, rows_per_expert, **options):
    tile = experts.tiles_for(rows_per_expert, torch.bfloat16)[0]
    tile = experts.fp8_tile_for(rows_per_expert) if options else tile
    layer = TiledExperts([gate_up], Gate(gpu(), 8, "gelu"), down, tile, **options)
    layer(half(32, gate_up.shape[-1]), routes_of(32, 128))


@pytest.mark.parametrize("rows_per_expert", [1, 32, 128])
def test_experts(compiled, rows_per_expert):
    run_experts(half(2, 1024, 2048), half(2, 2048, 512), rows_per_expert)
    check(compiled, 2)


@pytest.mark.parametrize(("capability", "rows_per_expert"), [(89, 16), (90, 16), (90, 128)])
def test_experts_in_fp8_use_its_arithmetic(capability, rows_per_expert):
    stacks = (stack([random_weight("fp8 by row", *own)] * 2) for own in [(1408, 2816), (2816, 704)])
    with compiled_for(capability) as kernels:
        run_experts(*stacks, rows_per_expert, rounds_to_fp8=True)
    check(kernels, 4)  # each matmul's inputs are rounded first
    assert all(re.search(r"mma.*e4m3\.e4m3", kernel.asm["ptx"]) for kernel in kernels[1::2])


def test_routers(compiled):
    sigmoid = {"score": "sigmoid", "bias": torch.empty(256)}
    for count, hidden, rows, rule in (
        (256, 2048, 32, RoutingRule(8, **sigmoid, groups=8, kept_groups=4)),
        (256, 2048, 512, RoutingRule(8, **sigmoid, block=32, capacity=48)),
        (128, 2816, 256, RoutingRule(8, expert_scales=half(128))),
    ):
        Router(gpu(), torch.empty(count, hidden), rule)(half(rows, hidden), longs(rows))
    check(compiled, 6)


def test_the_sums_into_the_residual_stream(compiled):
    norms = [norm_of(2816)] * 4
    run_trial(AddParts(gpu(), 2048, 8))
    run_trial(Sandwich(gpu(), norms[0], norms[1:]))
    run_trial(JoinBranches(gpu(), norms[:3], BranchScales(half(1), half(1)), 8))
    check(compiled, 3)


def test_the_kernels_around_an_algorithm_are_the_same_for_every_width(compiled):
    operation = CanvasKernels(gpu())
    for trial in operation.trials(1):
        trial.run(operation.kernel(1))
    check(compiled, 8)
    assert len({kernel.asm["cubin"] for kernel in compiled}) == 4


def test_capping_and_tempering(compiled):
    run_trial(Softcap(gpu(), 262144, 30))
    run_trial(Tempering(gpu(), 262144))
    check(compiled, 2)


@pytest.mark.parametrize("layout", ["int4", "int8 with zeros", "fp8 by row", "fp4"])
def test_narrow_matmuls(compiled, layout):
    """At the widths of DiffusionGemma's experts, which are no multiples of 128."""
    weight = random_weight(layout, 2816, 704)
    make_linear(gpu(), weight, None, gated(1408, 704))(half(16, 704))
    layer = make_linear(gpu(), weight, half(2816))
    for rows in (4, 256, 512):
        layer(half(rows, 704))
    run_experts(stack([random_weight(layout, 1408, 2816)] * 2), stack([weight] * 2), 16)
    check(compiled, 6)


@pytest.mark.parametrize("layout", [*(x for x in LAYOUTS if x != "int4 with zeros"), "bfloat16"])
def test_no_tile_of_any_format_races_on_hopper(for_hopper, layout):
    """As experts, whose loop is the dense layers' too."""
    weights = half(2, 1024, 2048)
    if layout in LAYOUTS:
        weights = stack([random_weight(layout, 1024, 2048)] * 2)
    tiles = {tile for rows in (16, 32, 64, 128) for tile in matmul.tiles_for(rows, torch.bfloat16)}
    tiles.add(experts.WIDE_TILE)
    for tile in tiles:
        layer = TiledExperts([weights], None, weights, tile)
        layer._matmul(routes_of(32, 256).by_expert, 256, half(32, 2048), weights, gate="silu")
    check(for_hopper, len(tiles))
    assert sum("wgmma" in kernel.asm["ptx"] for kernel in for_hopper) >= len(tiles) - 1


def test_nor_in_float16(for_hopper):
    layer = make_linear(Unchecked(dtype=torch.float16), random_weight("int4", 1024, 2048))
    for rows in (32, 128):
        layer(half(rows, 2048).half())
    check(for_hopper, 2)


def test_nor_does_a_quantized_head_or_a_group_of_odd_size(for_hopper):
    head = make_head(gpu(), random_weight("int4 with zeros", 1024, 2048))
    for rows in (16, 32, 64, 128):
        head(half(rows, 2048))
    check(for_hopper, 4)


def test_the_screen_finds_the_race_when_the_wait_is_taken_out(for_hopper):
    """If this fails after an upgrade of Triton, its compiler is mended and the wait can go."""
    jit, multiply = type(matmul.multiply), matmul.multiply
    unguarded = jit(multiply.fn)
    unguarded._unsafe_update_src(multiply.src.replace("_wait_for(sums)", "sums"))
    caller = jit(matmul.matmul_kernel.fn, do_not_specialize=["rows"])  # with no cached key
    with mock.patch.multiple(matmul, multiply=unguarded, matmul_kernel=caller):
        make_linear(gpu(), random_weight("int8 by row", 8192, 2048))(half(256, 2048))
    (kernel,) = for_hopper
    assert races(kernel)


@pytest.mark.parametrize("layout", ["int4 with zeros", "int8 with zeros", "bfloat16"])
def test_the_largest_tiles_fit_the_smallest_shared_memory(layout):
    """A matrix must be this wide for its loop to hold several turns at once."""
    with compiled_for(89) as kernels:
        weight = random_weight(layout, 2048, 3072) if layout in LAYOUTS else half(2048, 3072)
        layer = make_linear(gpu(), weight, None, Neighbours(norm_of(3072)))
        num_launches = 0
        for rows in (8, 16):
            fused = [own for name, own in built(layer, rows).items() if name.startswith("fused")]
            assert len(fused) > 1
            for kernel in fused:
                kernel(half(rows, 3072))
            num_launches += len(fused)
        weights = stack([weight] * 2) if layout in LAYOUTS else half(2, 2048, 3072)
        for tile in (experts.WIDE_TILE, matmul.tiles_for(128, torch.bfloat16)[0]):
            layer = TiledExperts([weights], None, weights, tile)
            layer._matmul(routes_of(32, 256).by_expert, 256, half(32, 3072), weights, gate="silu")
            num_launches += 1
    check(kernels, num_launches)


@pytest.mark.parametrize("capability", [89, 90])
def test_rounding_to_fp8(capability):
    codes = torch.empty(32, 18944, dtype=torch.float8_e4m3fn)
    with compiled_for(capability) as kernels:
        rowwise.round_to_fp8(half(32, 18944), codes, torch.empty(32, 1))
    check(kernels, 1)


@pytest.mark.parametrize("vocab_size", [151936, 262144])
def test_the_sampler(compiled, vocab_size):
    run_trial(Sampler(gpu(), vocab_size))
    run_trial(NoiseKeys(gpu()))
    check(compiled, 2)
