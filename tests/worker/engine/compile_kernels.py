"""Compile the attention kernels for GPUs that need not be here, and print their shared memory."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpu_worker.engines._torch.kv_memory import KVShape
from gpu_worker.engines._torch.triton_attention import _attend_tile, _constants

CASES = [
    (80, "bf16", KVShape(32, 8, 4, 128, torch.bfloat16)),
    (90, "bf16", KVShape(32, 8, 4, 128, torch.bfloat16)),
    (80, "fp32", KVShape(2, 3, 2, 8, torch.float32)),
    (90, "fp16", KVShape(26, 1, 4, 256, torch.float16)),
]


def main():
    for capability, numbers, shape in CASES:
        for prefill in (False, True):
            constants = _constants(shape, 16, prefill)
            signature = {
                **dict.fromkeys(["queries", "cache", "output"], f"*{numbers}"),
                **dict.fromkeys(["tiles", "blocks"], "*i32"),
                "query_stride": "i32",
                "cache_stride": "i64",
                "scale": "fp32",
                "window": "i32",
                **dict.fromkeys(constants, "constexpr"),
            }
            # As at a launch, which finds the pointers and strides to be multiples of 16.
            aligned = {(number,): [["tt.divisibility", 16]] for number in range(7)}
            kernel = triton.compile(
                ASTSource(_attend_tile, signature, constants, aligned),
                target=GPUTarget("cuda", capability, 32),
                options={"num_stages": 2},
            )
            assert kernel.asm["cubin"]
            print(kernel.asm["ptx"].split(".target")[1].split()[0], kernel.metadata.shared)


if __name__ == "__main__":
    main()
