"""Seeded random chains of reshapes, transposes and broadcasts, and what they do to an array."""

import math
import random

import numpy as np

from opassay_fusions.chains import Step, shape_after


def random_chain(seed):
    draw = random.Random(seed)
    start = shape = tuple(draw.choice([1, 1, 2, 2, 3, 4, 6]) for _ in range(draw.randint(1, 4)))
    steps = []
    for _ in range(draw.randint(1, 7)):
        op = draw.choice(["Reshape", "Reshape", "Transpose", "Transpose", "Expand", "Unsqueeze", "Squeeze"])
        units = [axis for axis, size in enumerate(shape) if size == 1]
        if op == "Transpose":
            numbers = draw.sample(range(len(shape)), len(shape))
        elif op == "Expand" and math.prod(shape) < 200:
            numbers = [draw.choice([1, 2, 4, 6]) if n == 1 else n for n in (1,) * draw.randint(0, 1) + shape]
        elif op == "Unsqueeze" and len(shape) < 6:
            added = draw.randint(1, 2)
            numbers = sorted(draw.sample(range(len(shape) + added), added))
        elif op == "Squeeze" and units and len(shape) > 1:
            numbers = sorted(draw.sample(units, draw.randint(1, min(len(units), len(shape) - 1))))
        else:
            op, numbers = "Reshape", regrouped(shape, draw)
        steps.append(Step(op, tuple(numbers)))
        shape = shape_after(shape, steps[-1])
    return start, steps


def regrouped(shape, draw):
    """Mostly splits and merges of the axes as they lie, and sometimes a cut right across them."""
    primes = []
    for size in shape:
        primes += [1] * (size == 1 and draw.random() < 0.5)
        for prime in draw.sample([2, 3], 2):
            while not size % prime:
                primes.append(prime)
                size //= prime
    if draw.random() < 0.1:
        draw.shuffle(primes)
    sizes = [1]
    for prime in primes:
        if draw.random() < 0.5 and len(sizes) < 6:
            sizes.append(prime)
        else:
            sizes[-1] *= prime
    return sizes


def evaluated(shape, steps):
    x = np.arange(math.prod(shape)).reshape(shape)
    functions = {"Reshape": np.reshape, "Transpose": np.transpose, "Expand": np.broadcast_to}
    for op, numbers in steps:
        x = (functions | {"Unsqueeze": np.expand_dims, "Squeeze": np.squeeze})[op](x, numbers)
    return x
