"""Each Triton kernel compiles for A100, Ada and H100 cards, at the real families' shapes.

Every kernel that is compiled for the H100 is also screened for a race with its matmuls.
"""

from unittest import mock

import pytest
import torch

from dllm_backend.kernels.attention.layer import Attention, Heads
from dllm_backend.kernels.cuda import matmul, rowwise
from dllm_backend.kernels.experts import Routing, StackedExperts
from dllm_backend.kernels.linear import make_head, make_linear
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.linear.quantized import stack
from dllm_backend.kernels.rowwise import RmsNorm, SiluGate
from dllm_backend.kernels.sampling import NoiseKeys, Sampler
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
    gain = None if "Gemma" in family else torch.ones(heads + kv_heads, size).bfloat16()
    own = Heads(heads, kv_heads, size, size // 2, 0.1, 1024 * ("sliding" in family), gain)
    every = request.node.callspec.params["compiled"] == 90
    num_candidates = run_trial(Attention(gpu(), 0, own), every)
    assert num_candidates >= (2 if every else 1)
    check(compiled, 2 * num_candidates)  # each rotates, and then attends


def norm_of(size):
    return RmsNorm(gpu(), half(size), 1e-6)


def gated(size, inputs):
    return Neighbours(norm_of(inputs), SiluGate(gpu(), size))


@pytest.mark.parametrize(("hidden", "fused", "mlp"), [(2048, 4096, 6144), (3584, 4608, 18944)])
def test_a_layers_other_kernels(compiled, hidden, fused, mlp):
    x, norm, around = half(4, hidden), norm_of(hidden), gated(mlp, hidden)
    make_linear(gpu(), half(fused, hidden), half(fused), Neighbours(norm))(x)
    make_linear(gpu(), half(2 * mlp, hidden), None, around)(half(16, hidden))
    make_linear(gpu(), half(hidden, mlp), None, Neighbours(adds=True))(half(4, mlp), x)
    norm(x)
    around.gate(half(4, 2 * mlp))
    check(compiled, 5)


@pytest.mark.parametrize("rows", [4, 1024, 4096])
def test_experts(compiled, rows):
    StackedExperts(gpu(), half(256, 1024, 2048), 8)(half(8 * rows, 2048), longs(256))
    check(compiled, 1)


def test_routing_and_mixing(compiled):
    routing = Routing(gpu(), 256, 8, 2048)
    routing.mix(half(256, 2048), routing.route(longs(32, 8)).places, torch.empty(32, 8))
    check(compiled, 2)


@pytest.mark.parametrize("layout", ["int4", "int8 with zeros", "fp8 by row", "fp4"])
def test_narrow_matmuls(compiled, layout):
    """At the widths of DiffusionGemma's experts, which are no multiples of 128."""
    weight = random_weight(layout, 2816, 704)
    make_linear(gpu(), weight, None, gated(1408, 704))(half(16, 704))
    layer = make_linear(gpu(), weight, half(2816))
    for rows in (4, 256, 512):
        layer(half(rows, 704))
    StackedExperts(gpu(), stack([weight] * 2), 2)(half(32, 704), longs(128))
    check(compiled, 5)


@pytest.mark.parametrize("layout", [*(x for x in LAYOUTS if x != "int4 with zeros"), "bfloat16"])
def test_no_tile_of_any_format_races_on_hopper(for_hopper, layout):
    """As experts, whose loop is the dense layers' too."""
    weights = half(2, 1024, 2048)
    if layout in LAYOUTS:
        weights = stack([random_weight(layout, 1024, 2048)] * 2)
    tiles = {tile for rows in (16, 32, 64, 128) for tile in matmul.tiles_for(rows, torch.bfloat16)}
    for tile in tiles:
        matmul.grouped(weights, tile, half(256, 2048), longs(256))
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
    source = matmul.matmul_kernel.src.replace("_wait_for(sums)", "sums")
    unguarded = type(matmul.matmul_kernel)(matmul.matmul_kernel.fn, do_not_specialize=["rows"])
    unguarded._unsafe_update_src(source)
    with mock.patch.object(matmul, "matmul_kernel", unguarded):
        make_linear(gpu(), random_weight("int4", 4096, 2048))(half(256, 2048))
    (kernel,) = for_hopper
    assert races(kernel)


@pytest.mark.parametrize("layout", ["int4 with zeros", "int8 with zeros"])
def test_the_largest_narrow_tiles_fit_the_smallest_shared_memory(layout):
    """A matrix must be this wide for its loop to hold several turns at once."""
    with compiled_for(89) as kernels:
        layer = make_linear(
            gpu(), random_weight(layout, 2048, 3072), None, Neighbours(norm_of(3072))
        )
        num_launches = 0
        for rows in (8, 16):
            fused = [own for name, own in built(layer, rows).items() if name.startswith("fused")]
            assert len(fused) > 1
            for kernel in fused:
                kernel(half(rows, 3072))
            num_launches += len(fused)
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
