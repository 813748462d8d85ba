"""Three of the benchmark's loops, as a user of Numba would write them."""

from typing import Any

from numba import cuda, float32

from peers.tableau import ERROR, STAGES

kernel, device = cuda.jit(fastmath=True), cuda.jit(device=True, inline=True, fastmath=True)


@device
def _lorenz(p: Any, rho: Any) -> Any:
    x, y, z = p
    return float32(10) * (y - x), x * (rho - z) - y, x * y - float32(8 / 3) * z


@device
def _moved(p: Any, distance: Any, slope: Any) -> Any:
    return p[0] + distance * slope[0], p[1] + distance * slope[1], p[2] + distance * slope[2]


@kernel
def ensemble(rhos: Any, ends: Any, rows: Any) -> None:
    row = cuda.grid(1)
    if row >= rows:
        return
    rho, p = rhos[row], (float32(1), float32(0), float32(0))
    for _ in range(1000):
        k1 = _lorenz(p, rho)
        k2 = _lorenz(_moved(p, float32(5e-4), k1), rho)
        k3 = _lorenz(_moved(p, float32(5e-4), k2), rho)
        k4 = _lorenz(_moved(p, float32(1e-3), k3), rho)
        slope = _moved(_moved(_moved(k1, float32(2), k2), float32(2), k3), float32(1), k4)
        p = _moved(p, float32(1e-3 / 6), slope)
    ends[row, 0], ends[row, 1], ends[row, 2] = p


@kernel
def gated_scan(kept: Any, added: Any, states: Any, rows: Any) -> None:
    row = cuda.grid(1)
    if row >= rows:
        return
    sequence, channel, state = row // 512, row % 512, float32(0)
    for step in range(1024):
        state = kept[sequence, step, channel] * state + added[sequence, step, channel]
        states[sequence, step, channel] = state


@device
def _combined(weights: Any, slopes: Any, count: Any) -> Any:
    total = float32(0), float32(0), float32(0)
    for i in range(count):
        total = _moved(total, weights[i], (slopes[i, 0], slopes[i, 1], slopes[i, 2]))
    return total


@kernel
def adaptive_ensemble(rhos: Any, ends: Any, rows: Any) -> None:
    row = cuda.grid(1)
    if row >= rows:
        return
    stages, errors = cuda.const.array_like(STAGES), cuda.const.array_like(ERROR)
    k, one = cuda.local.array((7, 3), float32), float32(1)
    rho, t, dt, p = rhos[row], float32(0), float32(1e-3), (one, float32(0), float32(0))
    k[0, 0], k[0, 1], k[0, 2] = _lorenz(p, rho)
    while t < one:
        until = min(t + dt, one)
        dt, ahead = until - t, p
        for stage in range(6):
            ahead = _moved(p, dt, _combined(stages[stage], k, stage + 1))
            k[stage + 1, 0], k[stage + 1, 1], k[stage + 1, 2] = _lorenz(ahead, rho)
        error, squares = _combined(errors, k, 7), float32(0)
        for i in range(3):
            scaled = dt * error[i] / (float32(1e-5) * (one + max(abs(p[i]), abs(ahead[i]))))
            squares += scaled * scaled / float32(3)
        if squares < one:
            t, p = until, ahead
            k[0, 0], k[0, 1], k[0, 2] = k[6, 0], k[6, 1], k[6, 2]
        least = one if squares < one else float32(0.2)
        dt *= min(max(float32(0.9) * squares ** float32(-0.1), least), float32(10))
    ends[row, 0], ends[row, 1], ends[row, 2] = p
