"""Seeded random programs that use every kind of operation."""

import numpy as np

import trimtab.codegen as tt

UNARY = [
    *(tt.tanh, tt.sigmoid, tt.relu, tt.silu, tt.gelu, tt.softplus, tt.elu, tt.sin, tt.cos, tt.erf, tt.arctan),
    *(tt.leaky_relu, tt.softmax, abs),
    lambda x: tt.exp(tt.clip(x, -3.0, 2.0)),
    lambda x: tt.log(x * x + 0.5),
    lambda x: tt.sqrt(abs(x) + 0.1),
    lambda x: 1 / (-2.0 - x * x),
    lambda x: tt.standardize(x, epsilon=0.1),
    lambda x: x - tt.max(x),
    lambda x: x + tt.mean(x),
    lambda x: x[::-1],
    lambda x: tt.interp(x, [-1, 0, 0.5], [2, -1, 3]),
]
BINARY = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, tt.maximum, tt.minimum]
JUMPING = [lambda a, b: tt.where(a > b + 0.01, a, -b), lambda a, b: a + tt.argmax(b), lambda a, b: tt.sign(a) * b]


def random_program(seed, jumps=False):
    rng = np.random.default_rng(seed)

    def choose(items):
        return items[rng.integers(len(items))]

    def layer(x, size):
        return x @ (rng.normal(size=(x.size, size)) / np.sqrt(x.size)) + rng.normal(size=size) / 3

    def sized(x, size):
        return x if x.size == size else layer(x, size) if rng.random() < 0.5 else x[rng.integers(x.size, size=size)]

    def looped(values):
        start, rows = choose(values), sized(choose(values), 6).reshape(3, 2)

        def body(turn, carried):
            following = tt.tanh(layer(tt.concatenate([carried[0], turn.rows(rows)]), start.size))
            return [following], [grow([following, choose(values)], depth=1)]

        (last,), (emitted,) = tt.loop(3, body, [start])
        return tt.concatenate([last, emitted.reshape(-1)[:9]])

    def indexed(values, depth):
        x, index = choose(values), tt.sum(choose(values)[0] > np.array([-0.21, 0.33]))
        rows = choose([rng.normal(size=(3, 2)), sized(choose(values), 6).reshape(3, 2)])
        cases = [lambda: [sized(grow([x, grow(values, depth)], depth), 3), choose([x[0], 1.5])]] * 3
        chosen, other = tt.switch(index, cases)
        return choose([chosen + other, tt.row(rows, index), tt.with_row(rows, 2 - index, chosen[:2]).reshape(-1)])

    def grow(values, depth=0):
        if jumps and rng.random() < 0.12:
            return indexed(values, depth)
        x, kind = choose(values[-3:]), rng.integers(7 - depth)
        if kind < 2:
            return choose(UNARY)(x)
        if kind == 2:
            return layer(x, rng.integers(1, 14))
        if kind == 3:
            return x * rng.normal(size=x.size) + rng.normal()
        if kind == 4:
            return choose(BINARY + JUMPING * jumps)(x, sized(choose(values), x.size))
        return tt.concatenate([x[:7], choose(values)[:3]]) if kind == 5 else looped(values)

    size = int(rng.integers(1, 8))
    centre, radius = rng.normal(size=size) * 10.0 ** rng.integers(-3, 4, size), 10.0 ** rng.integers(-2, 4, size)
    centre = np.clip(centre, -100 * radius, 100 * radius)
    x = tt.input("x", size, low=centre - radius, high=centre + radius)
    memory = choose([None, None, tt.state("s", 3), tt.state("s", 2, low=-0.5, high=0.7)])
    values = [(x - centre) / radius * 2] + ([] if memory is None else [memory])
    for _ in range(rng.integers(2, 9)):
        values.append(grow(values))
    updates = {} if memory is None else {memory: memory[::-1] * 0.5 + tt.tanh(sized(values[-1], memory.size)) * 0.2}
    outputs = {"y": values[-1] + layer(values[0], values[-1].size), "z": layer(choose(values), 2) + values[0][0]}
    return tt.program([x], outputs, updates)
