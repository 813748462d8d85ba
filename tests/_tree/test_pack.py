"""`pack` and `Packed`: round trips, transformations, errors and storage."""

import copy
import dataclasses
import decimal
import gc
import pickle
import pickletools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from half_integers import assert_same, choose, draw
from helpers import COMPLEX, FLOATS, INTEGERS, assert_bits, double, random_bits
from hypothesis import given
from hypothesis import strategies as st
from jax import export, lax
from jax.experimental import checkify, serialize_executable

import jax_cwise as cwise

pytestmark = pytest.mark.usefixtures("standard_promotion", "packing_as_on_a_gpu")

DTYPES = [*FLOATS, *COMPLEX, *INTEGERS, "bool", "float8_e4m3fn", "float8_e5m2"]
SHAPES = [(), (0,), (1,), (3,), (2, 0), (7, 9), (1029,)]


def repacked(f):
    return lambda packed: cwise.pack(f(packed.unpack()))


def arrays_in(packed):
    """All its leaves but the seal."""
    return jax.tree.leaves(packed)[1:]


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert_bits(a, b)


@pytest.fixture(params=["jnp", pytest.param("kernels", marks=pytest.mark.cuda)])
def anywhere(request):
    with jax.default_device(jax.devices("cpu" if request.param == "jnp" else None)[0]):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_bits(anywhere, rng, dtype):
    tree = [jnp.asarray(random_bits(rng, shape, dtype)) for shape in SHAPES]
    packed = cwise.pack(tree)
    assert len(arrays_in(packed)) == 3  # An empty array has a buffer of its own.
    assert_identical(packed.unpack(), tree)


def leaf(rng):
    shape = choose(rng, SHAPES)
    makers = [
        lambda: jnp.asarray(random_bits(rng, shape, choose(rng, ["f4", "i1", "bool"]))),
        lambda: jnp.full(shape, 2.5),  # Weakly typed.
        lambda: jnp.ones(shape, "int4"),
        lambda: jax.random.split(jax.random.key(1, impl=choose(rng, ["rbg", "threefry2x32"])), 3),
        lambda: None,
    ]
    return choose(rng, makers)()


@given(st.integers(0, 2**32), st.integers(0, 12))
def test_generated_trees(number, count):
    rng = np.random.default_rng(number)
    tree = {"a": [leaf(rng) for _ in range(count)], "b": (leaf(rng), {})}
    packed = cwise.pack(tree)
    assert_identical(packed.unpack(), tree)
    assert jax.tree.structure(jax.eval_shape(cwise.pack, tree)) == jax.tree.structure(packed)


@pytest.mark.parametrize("count", [0, 1, 600, pytest.param(10_000, marks=pytest.mark.gpu)])
def test_any_number_of_leaves(count):
    """XLA takes minutes to compile the largest for a CPU."""
    tree = [np.full(1 + i % 3, i, "i4") for i in range(count)]
    packed = cwise.pack(tree)
    assert len(arrays_in(packed)) == min(count, 1)
    assert [x.tolist() for x in packed.unpack()] == [x.tolist() for x in tree]


@pytest.mark.cuda
def test_more_leaves_than_a_call_takes():
    tree = [np.full(1 + i % 7, i, "f4") for i in range(1100)]
    step = cwise.jit(repacked(lambda tree: [2 * x for x in tree]), donate_argnums=0)
    assert_same(step(cwise.pack(tree)).unpack(), [2 * x for x in tree], "")


def test_leaves_that_are_no_arrays():
    tree = {"f": jnp.tanh, "name": "x", "flag": True, "set": {1}, "step": 0, "rate": 0.5}
    back = jax.jit(repacked(dict))(cwise.pack(tree)).unpack()
    assert all(back[name] is tree[name] for name in ("f", "name", "flag", "set"))
    assert all(jax.typeof(back[name]) == jax.typeof(tree[name]) for name in ("step", "rate"))
    assert (back["step"], back["rate"]) == (0, 0.5)


def test_a_step_is_traced_once():
    traces = []

    @jax.jit
    def step(packed):
        traces.append(None)
        count, weights = packed.unpack()
        return cwise.pack((count + 1, [w * 0.5 for w in weights]))

    packed = cwise.pack((0, [np.ones(3), jnp.ones(2), jnp.ones(2**19)]))
    assert step(step(step(packed))).unpack()[0] == 3 and len(traces) == 1


def test_equal_layouts_look_at_their_leaves_only_once():
    class Watched:
        comparisons = 0

        def __hash__(self):
            return 0

        def __eq__(self, other):
            Watched.comparisons += 1
            return True

    packs = [cwise.pack([Watched(), *[np.ones(2)] * 50]) for _ in range(3)]
    for _ in range(5):
        assert len(set(map(jax.tree.structure, packs))) == 1
    assert Watched.comparisons == 2


@pytest.mark.parametrize("pack", [cwise.pack, jax.jit(cwise.pack)])
def test_the_argument_outlives_a_donation(pack):
    large = jnp.ones(2**19)
    tree = [jnp.ones(3), jnp.ones(4), jnp.int32(1), large, large]
    packed = pack(tree)
    assert len(arrays_in(packed)) == 4
    jax.jit(repacked(lambda tree: [x + 1 for x in tree]), donate_argnums=0)(packed)
    assert all(x.is_deleted() for x in arrays_in(packed))
    assert all((x == 1).all() for x in tree)


def test_leaves_elsewhere_stay_there():
    first, second = jax.devices("cpu")[:2]
    on_host = jax.sharding.SingleDeviceSharding(first, memory_kind="pinned_host")
    tree = [jax.device_put(np.ones(3, "f4"), place) for place in (first, first, second, on_host)]
    back = cwise.pack(tree).unpack()
    assert [x.sharding for x in back] == [x.sharding for x in tree]


def polynomial(tree):
    return sum((x * x * (i + 1)).sum() for i, x in enumerate(tree["floats"][1:])) * tree["n"][0]


@pytest.fixture
def tree(rng):
    floats = [jnp.asarray(draw(rng, shape)) for shape in [(3,), (), (2, 5), (7,), (1,), (4,)]]
    return {"floats": floats, "n": [jnp.int32(2), jnp.int32(3)]}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, cwise.jit, jax.checkpoint])
def test_derivatives(anywhere, tree, wrap):
    expected = jax.grad(polynomial, allow_int=True)(tree)
    of_packed = jax.grad(wrap(lambda p: polynomial(p.unpack())), allow_int=True)(cwise.pack(tree))
    through = jax.grad(wrap(lambda t: polynomial(cwise.pack(t).unpack())), allow_int=True)(tree)
    for actual in of_packed.unpack(), through:
        assert_same(actual["floats"], expected["floats"], "")
        assert all(x.dtype == jax.dtypes.float0 and x.shape == () for x in actual["n"])


def test_each_is_the_others_transpose(tree):
    floats = tree["floats"]
    (back,) = jax.vjp(cwise.pack, floats)[1](cwise.pack(floats))
    assert_same(back, floats, "")
    hessians = [
        jax.hessian(lambda x, f=f: polynomial({**tree, "floats": f(x)}))(floats)
        for f in (list, lambda x: cwise.pack(x).unpack())
    ]
    assert_same(*hessians, "")


def test_vmap(anywhere, tree):
    def f(first, rest):
        packed = cwise.pack({**tree, "floats": [first, *rest]})
        return packed, polynomial(packed.unpack())

    rest = [jnp.stack([x, 2 * x], -1) for x in tree["floats"][1:]]
    packed, values = jax.vmap(f, (None, -1))(tree["floats"][0], rest)
    assert values.tolist() == [polynomial(tree), 4 * polynomial(tree)]
    back = jax.vmap(cwise.Packed.unpack, out_axes=-1)(packed)
    assert_same(back["floats"][1:], rest, "")


def test_checkify_and_export_see_through_it(tree):
    step = repacked(lambda tree: jax.tree.map(lambda x: x * 2, tree))
    error, checked = checkify.checkify(step, checkify.float_checks)(cwise.pack(tree))
    assert error.get() is None and checked.unpack()["n"] == [4, 6]
    through = jax.jit(lambda tree: step(cwise.pack(tree)).unpack())
    assert "custom_call" not in export.export(through, platforms=["cuda"])(tree).mlir_module()


def test_64_bits_outlast_their_context(anywhere):
    def f(x):
        with jax.enable_x64(True):
            wide = cwise.pack([x.astype("f8") * 1e300] * 6).unpack()
            return (wide[5] / 1e300).astype("f4")

    assert jax.jit(f)(jnp.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "change", [lambda x: x[1:], lambda x: x[None], lambda x: x.astype("f2"), lambda x: x.shape[0]]
)
def test_arrays_that_no_longer_fit(tree, change):
    changed = jax.tree.map(lambda x: change(x) if x.ndim else x, cwise.pack(tree))
    with pytest.raises(ValueError, match=r"no longer fit its layout: number 0 should be float32\["):
        changed.unpack()


def test_a_loop_whose_step_changes_the_layout(tree):
    step = repacked(lambda tree: {**tree, "n": tree["n"] * 2})
    with pytest.raises(TypeError, match=r"(?s)layout of 8 leaves.*layout of 10 leaves.*only if"):
        lax.fori_loop(0, 2, lambda _, packed: step(packed), cwise.pack(tree))


def test_keys_share_a_vector_with_integers():
    tree = {"key": jax.random.key(0), "raw": jax.random.PRNGKey(1), "count": np.uint32(7)}
    packed = cwise.pack(tree)
    assert len(arrays_in(packed)) == 1
    assert_identical(packed.unpack(), jax.tree.map(jnp.asarray, tree))


def test_a_packed_tree_inside_another(tree):
    inner, rest = cwise.pack((cwise.pack(tree), [jnp.ones(2)])).unpack()
    assert_identical((inner.unpack(), rest), (tree, [jnp.ones(2)]))


def test_constants_that_only_compare_equal_are_kept_apart():
    firsts = [cwise.pack([x]) for x in (decimal.Decimal("1.0"), decimal.Decimal("1.00"))]
    assert [str(packed.unpack()[0]) for packed in firsts] == ["1.0", "1.00"]


def test_types_alone_cannot_be_packed():
    with pytest.raises(TypeError, match=r"tree\['w'\] has a ShapeDtypeStruct.*eval_shape"):
        cwise.pack({"w": jax.ShapeDtypeStruct((2,), "f4")})


def test_types_alone_cannot_be_unpacked(tree):
    types = jax.eval_shape(cwise.pack, tree)
    with pytest.raises(TypeError, match=r"ShapeDtypeStruct.*eval_shape\(Packed.unpack"):
        types.unpack()
    assert jax.eval_shape(cwise.Packed.unpack, types) == jax.eval_shape(lambda: tree)


def test_no_tracer_outlives_a_packed_step(kernel_calls):
    tree = [jnp.arange(3.0 + i) for i in range(8)]
    with jax.checking_leaks():
        actual = cwise.jit(repacked(double))(cwise.pack(tree)).unpack()
    assert_identical(actual, double(tree))
    assert kernel_calls == ["fuse"] * 3


def test_a_pickle_holds_the_tree_and_no_private_name(tree):
    tree = {**tree, "key": jax.random.key(3)}
    stored = pickle.dumps(cwise.pack(tree))
    assert "jax_cwise._" not in str([argument for _, argument, _ in pickletools.genops(stored)])
    for restored in pickle.loads(stored), copy.deepcopy(cwise.pack(tree)):
        assert_identical(restored.unpack(), tree)
        assert jax.tree.structure(restored) == jax.tree.structure(cwise.pack(tree))


def test_a_checkpoint_through_orbax(tree, tmp_path):
    import orbax.checkpoint as ocp

    packed = cwise.pack(tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", packed.unpack())
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", tree)
    assert_identical(restored, tree)
    assert jax.tree.structure(cwise.pack(restored)) == jax.tree.structure(packed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    weights: list
    factor: object = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Settings:
    rate: float


class Elementwise:
    def __eq__(self, other):
        return np.array([True, True])

    def __hash__(self):
        return 0


OBJECTS = {
    "numbers": lambda: (2, 2.0, True, 1),
    "mutable": lambda: (Settings(0.1), Settings(0.1)),
    "sets": lambda: ({1}, {1}),
    "elementwise ==": lambda: (Elementwise(), Elementwise()),
    "text": lambda: (np.array(["a", "b"]), np.array(["a", "b"])),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_static_data_comes_back_as_the_object_that_was_given(name):
    objects = OBJECTS[name]()
    packs = [cwise.pack(Scaled([jnp.ones(2), jnp.ones(3)], x)) for x in objects]
    assert all(packed.unpack().factor is x for packed, x in zip(packs, objects, strict=True))


@pytest.mark.parametrize("name", list(OBJECTS)[1:])
def test_a_step_gives_each_tree_its_own_constants(name):
    step, objects = jax.jit(repacked(list)), OBJECTS[name]()
    packs = [step(step(cwise.pack([x, jnp.ones(2), jnp.ones(3)]))) for x in objects]
    assert all(packed.unpack()[0] is x for packed, x in zip(packs, objects, strict=True))


def test_no_cache_keeps_a_users_object_alive():
    leaf, static = Settings(0.1), Settings(0.2)
    references = weakref.ref(leaf), weakref.ref(static)
    cwise.pack(Scaled([leaf, jnp.ones(2), jnp.ones(3)], static)).unpack()
    del leaf, static
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_compiled_step_can_be_serialised(tree):
    packed = cwise.pack({**tree, "key": jax.random.key(0), "name": "a"})
    structure = jax.tree.structure(packed)
    assert pickle.loads(pickle.dumps(structure)) == structure
    compiled = cwise.jit(repacked(lambda x: {**x, "n": double(x["n"])})).lower(packed).compile()
    stored = pickle.dumps(serialize_executable.serialize(compiled))
    step = serialize_executable.deserialize_and_load(
        *pickle.loads(stored), execution_devices=jax.devices()[:1]
    )
    assert step(step(packed)).unpack()["n"] == [8, 12]


TOO_WIDE = [np.int64(5_000_000_000), np.array([1, -(2**40)]), np.uint64(2**32), 1e300]
TOO_WIDE += [np.array([np.inf, -1e39]), np.complex128(1e300j)]


@pytest.mark.parametrize("value", TOO_WIDE, ids=str)
def test_a_64_bit_value_that_does_not_fit_is_refused(value):
    with pytest.raises(ValueError, match=r"tree\['x'\] holds .* out of the range.*x64"):
        cwise.pack({"w": jnp.ones(2), "x": value})
    with jax.enable_x64(True):
        np.testing.assert_array_equal(cwise.pack([value, value]).unpack()[1], value)


def test_a_64_bit_value_that_fits_is_narrowed():
    tree = [np.int64(-7), np.array([np.inf, np.nan, 0.5]), np.uint64(2**32 - 1)]
    assert_identical(cwise.pack(tree).unpack(), list(map(jnp.asarray, tree)))


@pytest.mark.parametrize("size", [16, 300_000])
def test_numpy_arrays_are_copied(size):
    """On a CPU, JAX keeps memory that is aligned to 64 bytes."""
    memory = np.zeros(4 * size + 64, "u1")
    weights = memory[-memory.ctypes.data % 64 :][: 4 * size].view("f4")
    packed = cwise.pack([weights, weights])
    weights[:] = 1
    assert not any(x.any() for x in packed.unpack())


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fn", "bfloat16", "float16"])
def test_a_nan_keeps_its_bits_where_xla_moves_it(anywhere, rng, dtype):
    tree = [jnp.asarray(random_bits(rng, (3, size), dtype)) for size in (500, 700)]
    assert_identical(jax.vmap(cwise.Packed.unpack)(jax.vmap(cwise.pack)(tree)), tree)
    through = cwise.jit(lambda tree: cwise.pack(tree).unpack(), implementation="xla")
    assert_identical(through(tree), tree)


def test_a_gradient_passes_through_a_batch_of_packed_halves():
    def total(tree):
        return sum((x * x).sum() for x in jax.vmap(lambda x: cwise.pack(x).unpack())(tree))

    tree = [jnp.ones((2, 3), "bfloat16"), jnp.ones((2, 4), "bfloat16")]
    assert_identical(jax.grad(total)(tree), double(tree))


@pytest.mark.parametrize("place", ["a device", "a mesh"])
def test_a_step_on_placed_arrays_compiles_once(place, caplog):
    mesh = jax.make_mesh((8,), ("data",), devices=jax.devices("cpu"))
    where = jax.NamedSharding(mesh, jax.P()) if place == "a mesh" else jax.devices("cpu")[1]
    packed = cwise.pack(jax.device_put([np.ones(2, "f4"), np.ones(3, "f4")], where))
    step = cwise.jit(repacked(double), donate_argnums=0)
    packed = step(packed)
    with jax.log_compiles():
        packed = step(step(packed))
    assert not any("compilation" in record.message for record in caplog.records)
    assert packed.unpack()[0].tolist() == [8, 8]
