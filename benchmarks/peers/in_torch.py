"""Training steps beside PyTorch's, from the same weights. Both multiply in TF32."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from contenders import OURS, PACKED, PLAIN, compile_afresh, fresh_arguments
from programs import frameworks, recurrences
from programs.variants import Variant
from torch.nn import functional

from peers.runners import Runner, in_jax, repeating

torch.set_float32_matmul_precision("high")


def _tensor(x: Any) -> Any:
    return torch.tensor(np.asarray(x), device="cuda")


def _training(loss: Callable[[], Any], update: Callable[[], Any], is_captured: bool) -> Runner:
    """Its result is the loss before any update."""
    with torch.no_grad():
        first = float(loss())

    def step() -> None:
        loss().backward()
        update()

    if not is_captured:
        return Runner(repeating(step, torch.cuda.synchronize), lambda: first)
    with torch.cuda.stream(torch.cuda.Stream()):
        repeating(step, torch.cuda.synchronize)(3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        step()

    def replay(keep_alive: Any = step) -> None:
        graph.replay()

    return Runner(repeating(replay, torch.cuda.synchronize), lambda: first)


def small_rnn() -> dict[str, Runner]:
    call = recurrences.small_rnn(Variant())
    weights, _, sequences = call.arguments
    cell, items = torch.nn.GRU(32, 32, bias=False, device="cuda"), _tensor(sequences)
    with torch.no_grad():
        cell.weight_ih_l0.copy_(_tensor(weights[0].T))
        cell.weight_hh_l0.copy_(_tensor(weights[1].T))
    optimizer = torch.optim.Adam(cell.parameters(), 1e-3, fused=True, capturable=True)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    theirs = _training(lambda: functional.mse_loss(cell(items)[0][:-1], items[1:]), update, True)
    return {**in_jax(call), "cuDNN's GRU, in a CUDA graph": theirs}


def residual_network() -> dict[str, Runner]:
    program = frameworks.equinox(False)
    blocks = [
        [_tensor(x).requires_grad_() for x in jax.tree.leaves(own)] for own in program.state[0]
    ]
    params, (inputs, wanted) = [x for own in blocks for x in own], map(_tensor, program.batch)
    optimizer = torch.optim.AdamW(params, 1e-5, weight_decay=0.1, fused=True, capturable=True)

    def loss(x: Any, wanted: Any) -> Any:
        for scale, shift, *dense in blocks:
            hidden = functional.linear(functional.layer_norm(x, [512], scale, shift), *dense[:2])
            x = x + functional.linear(hidden.relu(), *dense[2:])
        return functional.cross_entropy(x, wanted.long())

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def in_a_loop(label: str) -> Runner:
        step, arguments = compile_afresh(program, label)[1], list(fresh_arguments(program, label))
        arguments[0], first = step(*arguments)

        def launch() -> None:
            arguments[0], _ = step(*arguments)

        return Runner(repeating(launch, lambda: jax.block_until_ready(arguments)), lambda: first)

    compiled = torch.compile(loss)
    return {
        **{label: in_a_loop(label) for label in (OURS, PACKED, PLAIN)},
        "torch.compile": _training(lambda: compiled(inputs, wanted), update, False),
        "torch.compile, in a CUDA graph": _training(lambda: compiled(inputs, wanted), update, True),
    }
