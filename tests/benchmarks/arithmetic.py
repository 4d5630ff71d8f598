"""Count the floating-point operations of training, and measure the machine's peak rate.

As a script, it takes the arguments of `s2s` and prints the FLOP per target token of a run's first steps.
"""

import functools
import math
import os

import torch
from harness import measure_min_seconds
from torch.utils.flop_counter import FlopCounterMode

_STEP_COUNT = 6


@functools.cache
def measure_matmul_flops(precision):
    """Return the FLOP/s of a large matrix multiplication in `precision`, on all cores."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = torch.randn(2000, 512, dtype=dtype), torch.randn(512, 2048, dtype=dtype)
    return 20 * 2 * 2000 * 512 * 2048 / measure_min_seconds(lambda: [left @ right for _ in range(20)])


def format_utilization(flops, precision):
    peak_flops = measure_matmul_flops(precision)
    return f"{flops / peak_flops:.0%} of {peak_flops / 1e9:.0f} GFLOP/s in {precision}"


def _count_lstm_flops(inputs, input_weight, hidden_weight, *_, **__):
    return 2 * inputs[0] * inputs[1] * (math.prod(input_weight) + math.prod(hidden_weight))


def _print_flops_per_token():
    from s2s_cli.cli.main import main
    from s2s_cli.training.trainer import GradientTask, Trainer

    aten, flops = torch.ops.aten, []
    fused_op_counters = {
        aten.mkldnn_rnn_layer: _count_lstm_flops,
        aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * _count_lstm_flops(*shapes),
    }
    compute, step = GradientTask.__call__, Trainer.step

    def compute_and_count(*arguments):
        with FlopCounterMode(display=False, custom_mapping=fused_op_counters) as counter:
            result = compute(*arguments)
        flops.append(counter.get_total_flops())
        return result

    def step_and_report(trainer, budget_fraction):
        result = step(trainer, budget_fraction)
        if trainer.state.progress.step + 1 == _STEP_COUNT:
            print(sum(flops) / (trainer.state.progress.tokens + result.token_count), flush=True)
            os._exit(0)
        return result

    GradientTask.__call__, Trainer.step = compute_and_count, step_and_report
    main()


if __name__ == "__main__":
    _print_flops_per_token()
