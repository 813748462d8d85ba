"""The steps of irregular random programs. `random_programs.py` calls and checks them.

Values are integers from -4 to 4 in any dtype, so every way of computing them must agree exactly.
A step draws its choices while it is traced, from a generator that each trace starts afresh.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from half_integers import choose
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import jax_cwise as cwise

DTYPES = ["f4", "f4", "f4", "bfloat16", "f2", "i4", "i1"]
WIDTH = 6  # The last axis of most leaves, and the length of the vector that they share.
STEPS, ON_ANY_MESH = {}, set()


def step(function=None, *, on_any_mesh=False):
    """Without `on_any_mesh`, the step's types would not check on Explicit axes."""
    if function is None:
        return functools.partial(step, on_any_mesh=on_any_mesh)
    STEPS[function.__name__] = function
    ON_ANY_MESH.update([function.__name__] * on_any_mesh)
    return function


def like(y, x):
    return lax.convert_element_type(y, x.dtype)


def small(x):
    return lax.clamp(np.array(-4, x.dtype), x, np.array(4, x.dtype))


def wrapped(x):
    """Unlike `small`, this tells large values apart."""
    return lax.rem(x, np.array(5, x.dtype))


def wide(x):
    return lax.convert_element_type(x, "f4")


def filled(x, value):
    return jnp.full_like(x, like(value, x))


@dataclasses.dataclass
class Scope:
    """What a step can use. All its trees have the same shapes, in any dtypes."""

    rng: np.random.Generator
    trees: list
    scalars: list
    vector: jax.Array
    pack: object  # `cwise.pack`, or the reference's stand-in for it.
    mesh: object
    log: list
    depth: int = 0
    extras: list = dataclasses.field(default_factory=list)  # Arrays of other shapes, to return.

    def run(self, count):
        is_explicit = self.mesh is not None and self.mesh.explicit_axes
        names = [name for name in STEPS if name in ON_ANY_MESH or not is_explicit]
        self.run_named([self.choose(names) for _ in range(count)])

    def run_named(self, names):
        for name in names:
            self.log.append("  " * self.depth + name)
            if (tree := STEPS[name](self)) is not None:
                self.trees.append(tree)

    def choose(self, options):
        return choose(self.rng, options)

    def maybe(self, chance=0.5):
        return self.rng.random() < chance

    def tree(self):
        return self.trees[-1] if self.maybe() else self.choose(self.trees)

    def scalar(self):
        if self.maybe(0.15):
            return np.float32(self.rng.integers(-3, 4))
        return self.scalars[-1] if self.maybe() else self.choose(self.scalars)

    def index(self):
        """It may lie outside the array."""
        return lax.convert_element_type(self.scalar(), "i4")

    def each(self, f, where=lambda x: True):
        """`f` on the leaves of two trees. Sometimes it passes over a few."""
        chance = self.choose([1, 1, 1, 0.7])
        pairs = zip(self.tree(), self.tree(), strict=True)
        return [f(x, like(y, x)) if self.maybe(chance) and where(x) else x for x, y in pairs]

    def body(self):
        """A function of a packed state, which is a tree and a scalar, and one of it unpacked."""
        seed, count = self.rng.integers(2**32), self.rng.integers(3)
        outer = [self.tree()], [self.scalar()]
        log = self.log

        def run(state, *scalars):
            nonlocal log
            tree, scalar = state
            trees, scalars = [*outer[0], tree], [*outer[1], *scalars, scalar]
            inner = dataclasses.replace(
                self, rng=np.random.default_rng(seed), trees=trees, scalars=scalars, log=log
            )
            inner.depth, inner.extras, log = self.depth + 1, [], []
            inner.run(count if self.depth < 2 else 0)
            return list(map(like, inner.tree(), tree)), wide(inner.scalar())

        return (lambda state, *scalars: self.pack(run(state.unpack(), *scalars))), run

    def carrying(self, control, bodies=1):
        """`control(state, *bodies)` gives the new state."""
        on_packed, on_trees = zip(*(self.body() for _ in range(bodies)), strict=True)
        state = self.tree(), wide(self.scalar())
        if self.maybe(0.4) and self.mesh is None:
            tree, scalar = control(self.pack(state), *on_packed).unpack()
        else:
            tree, scalar = control(state, *on_trees)
        self.scalars.append(scalar)
        return tree


def has_the_width(x):
    return x.shape[-1:] == (WIDTH,)


def has_rows(x):
    return x.ndim > 1


# ---- Elementwise ----

PAIRINGS = [
    lambda x, y: small(x + y),
    lambda x, y: small(x - y),
    lambda x, y: wrapped(x * y),
    lambda x, y: jnp.where(x < y, -x, y),
    lambda x, y: -x,
    jnp.maximum,
]


@step(on_any_mesh=True)
def pair(scope):
    return scope.each(scope.choose(PAIRINGS))


@step(on_any_mesh=True)
def with_a_scalar(scope):
    f, scalar = scope.choose(PAIRINGS), scope.scalar()
    return scope.each(lambda x, _: f(x, like(scalar, x)))


@step(on_any_mesh=True)
def with_literals(scope):
    count = scope.choose([1, 1, 2, 40])

    def shift(x, _):
        own = np.array(scope.rng.integers(1, 3), x.dtype)
        return small(functools.reduce(lambda y, _: (y + own) - 1, range(count), x))

    return scope.each(shift)


@step(on_any_mesh=True)
def cast(scope):
    dtype = scope.choose(DTYPES)
    return [x.astype(dtype) for x in scope.tree()]


@step(on_any_mesh=True)
def mingle(scope):
    """Leaves of one shape change places, or all become the first of them."""
    tree, order = scope.tree(), scope.choose([0, 1])
    return [
        next(y for y in [*tree[order * (i + 1) :], *tree] if y.shape == x.shape)
        for i, x in enumerate(tree)
    ]


@step
def through_views(scope):
    f = scope.choose(PAIRINGS)
    return scope.each(lambda x, y: f(x.reshape(1, -1), y.reshape(1, -1)).reshape(x.shape))


@step
def outside_kernels(scope):
    def product(x, _):
        return like(wrapped(wide(x) @ jnp.tri(WIDTH)), x)

    if scope.maybe():
        return scope.each(product, has_the_width)
    barrier = scope.maybe()
    return lax.optimization_barrier(scope.tree()) if barrier else list(map(jnp.flip, scope.tree()))


@step
def tree_op(scope):
    tree, scalar = scope.tree(), scope.scalar()
    if scope.maybe():
        return cwise.tree.select(scalar > 0, tree, list(map(like, scope.tree(), tree)))
    scope.scalars.append(wrapped(2 * cwise.tree.l2_loss(list(map(wide, tree)))))


# ---- Uniform values ----


@step(on_any_mesh=True)
def fill(scope):
    shared, is_shared = scope.scalar(), scope.maybe(0.7)
    return scope.each(lambda x, _: filled(x, shared if is_shared else scope.scalar()))


@step(on_any_mesh=True)
def fill_one_leaf(scope):
    tree, scalar = list(scope.tree()), scope.scalar()
    position = scope.rng.integers(len(tree))
    tree[position] = small(2 * filled(tree[position], scalar))
    return tree


@step(on_any_mesh=True)
def scalar_arithmetic(scope):
    for _ in range(scope.rng.integers(1, 4)):
        scope.scalars.append(scope.choose(PAIRINGS)(wide(scope.scalar()), wide(scope.scalar())))


@step
def element(scope):
    scope.scalars.append(wide(scope.choose(scope.tree()).ravel()[-1]))


# ---- Totals ----

REDUCTIONS = [jnp.sum, jnp.sum, jnp.max, jnp.min]


@step(on_any_mesh=True)
def fold_of_totals(scope):
    """The totals may be combined by another reduction than the one that made them."""
    reduce, combine = scope.choose(REDUCTIONS), scope.choose([jnp.add, jnp.maximum, jnp.minimum])
    totals = [reduce(wide(x)) for x in scope.tree()]
    if scope.maybe(0.2):
        totals.append(scope.choose(totals))
    if scope.maybe(0.2):
        scope.extras.append(scope.choose(totals))
    is_stacked = scope.maybe(0.2)
    total = jnp.stack(totals).sum() if is_stacked else functools.reduce(combine, totals)
    scope.scalars.append(wrapped(total))
    return with_a_scalar(scope) if scope.maybe() else None


@step(on_any_mesh=True)
def own_total(scope):
    reduce, fills = scope.choose(REDUCTIONS), scope.maybe(0.3)

    def use(x, y):
        total = like(wrapped(reduce(wide(y))), x)
        return filled(x, total) if fills else small(x - total)

    return scope.each(use)


@step(on_any_mesh=True)
def truth(scope):
    test, combine = (
        scope.choose([jnp.all, jnp.any]),
        scope.choose([jnp.logical_and, jnp.logical_or]),
    )
    limit = scope.choose([-4, 3])
    scope.scalars.append(wide(functools.reduce(combine, [test(x > limit) for x in scope.tree()])))


@step
def total_along_an_axis(scope):
    reduce, axis, is_kept = scope.choose(REDUCTIONS), scope.choose([0, 1, -1]), scope.maybe(0.4)

    def use(x, y):
        total = reduce(wide(y), axis, keepdims=True)
        scope.extras.extend([total] * is_kept)
        return small(x - like(wrapped(total), x))

    return scope.each(use, has_rows)


@step
def total_as_a_leaf(scope):
    """As the gradient of a bias of one element is."""
    reduce, tree = scope.choose(REDUCTIONS), scope.tree()
    totals = [jnp.broadcast_to(reduce(wide(scope.choose(tree))), x.shape) for x in tree]
    return [like(wrapped(y + wide(x)), x) for x, y in zip(tree, totals, strict=True)]


@step
def dot(scope):
    return scope.each(lambda x, y: small(x - like(wrapped(jnp.vdot(wide(x), wide(y))), x)))


@step
def gradient(scope):
    other = list(map(wide, scope.tree()))

    def loss(tree, vector, scalar):
        terms = (
            x * y * (vector if has_the_width(x) else scalar)
            for x, y in zip(tree, other, strict=True)
        )
        return sum(x.sum() for x in terms)

    arguments = list(map(wide, scope.tree())), scope.vector, wide(scope.scalar())
    tree, scope.vector, scalar = jax.tree.map(wrapped, jax.grad(loss, (0, 1, 2))(*arguments))
    scope.scalars.append(scalar)
    return tree


# ---- Operands that leaves of different sizes share ----


@step
def with_the_vector(scope):
    f = scope.choose(PAIRINGS)
    return scope.each(lambda x, _: f(x, like(scope.vector, x)), has_the_width)


@step
def vector_alone(scope):
    """No operand has the leaf's size."""
    f, scalar, is_written_out = scope.choose(PAIRINGS[:3]), scope.scalar(), scope.maybe(0.3)

    def spread(x, _):
        vector = like(scope.vector, x)
        return f(filled(x, scalar), jnp.broadcast_to(vector, x.shape) if is_written_out else vector)

    return scope.each(spread, has_the_width)


@step
def new_vector(scope):
    if leaves := list(filter(has_the_width, scope.tree())):
        scope.vector = wrapped(wide(scope.choose(leaves)).reshape(-1, WIDTH).sum(0))


@step
def outer_product(scope):
    def outer(x, _):
        return wrapped(x.max(-1, keepdims=True) * like(scope.vector, x))

    return scope.each(outer, has_the_width)


# ---- Rows at a traced index ----


@step
def read_a_row(scope):
    index, dtype = scope.index(), scope.choose(DTYPES)
    if scope.maybe():
        scope.extras += [x[index].astype(dtype) for x in scope.tree() if has_rows(x)]
        return None
    return scope.each(lambda x, y: jnp.minimum(x, y[index]), has_rows)


@step
def write_a_row(scope):
    read, written, scalar = scope.index(), scope.index(), scope.scalar()
    kind = scope.choose(["copied", "computed", "uniform"])

    def write(x, y):
        if kind == "copied":
            return lax.dynamic_update_index_in_dim(x, y[read], written, 0)
        return x.at[written].set(-x[read] if kind == "computed" else filled(y[0], scalar))

    return scope.each(write, has_rows)


# ---- Control flow ----


@step
def cond(scope):
    predicate = scope.scalar() > 0
    return scope.carrying(lambda state, *bodies: lax.cond(predicate, *bodies, state), bodies=2)


@step
def switch(scope):
    index = scope.index()
    return scope.carrying(lambda state, *bodies: lax.switch(index, bodies, state), bodies=3)


@step
def scan(scope):
    xs = scope.vector[: scope.choose([0, 1, 3])]
    return scope.carrying(lambda state, f: lax.scan(lambda *a: (f(*a), None), state, xs)[0])


@step
def while_loop(scope):
    end = scope.index() % 3
    return scope.carrying(lambda state, f: lax.fori_loop(0, end, lambda i, x: f(x, wide(i)), state))


@step(on_any_mesh=True)
def call(scope):
    wrap = scope.choose([jax.jit, jax.checkpoint])
    return scope.carrying(lambda state, f: wrap(f)(state))


@step
def on_each_shard(scope):
    if scope.mesh is None or scope.depth > 0:
        return own_total(scope)
    tree = scope.tree()
    specs = [PartitionSpec("a") if x.ndim and len(x) % 4 == 0 else PartitionSpec() for x in tree]

    def local(tree):
        return [small(x - like(wrapped(wide(x).sum()), x)) for x in tree]

    return jax.shard_map(local, mesh=scope.mesh, in_specs=(specs,), out_specs=specs)(tree)


@step
def constrain(scope):
    """The mesh's axis need not divide the leaf's."""
    if scope.mesh is None:
        return pair(scope)
    split = NamedSharding(scope.mesh, PartitionSpec(scope.choose(["a", "b", None])))
    tree = [jnp.flip(x) for x in scope.tree()] if scope.maybe() else scope.tree()
    return [lax.with_sharding_constraint(x, split) if x.ndim else x for x in tree]
