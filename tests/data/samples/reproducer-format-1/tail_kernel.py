import torch

import opassay as oa


def tail(x, scale):
    y = x.sin() * scale
    if len(x) > 16:
        y[len(x) // 16 * 16 :] = 0
    return y


@oa.case(tail, inputs=lambda: (torch.randn(77, 40), 2.0), gradients=False)
def scaled_sine(x, scale):
    return x.sin() * scale
