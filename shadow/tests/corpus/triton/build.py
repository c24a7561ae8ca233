"""Compiles the kernels beside this file for sm_90. It needs no GPU."""

import re
from pathlib import Path
from typing import Any

import kernels
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

HERE = Path(__file__).parent
HELPERS = {"product_tile"}
# Parameters promised to be multiples of 16, which lets Triton use vector accesses.
ALIGNED = {"add": ["out", "x", "y", "n"], "silu_bf16": ["out", "x", "n"], "embedding": ["out", "table", "leading"]}


def compile_kernel(name: str) -> Any:
    kernel = getattr(kernels, name)
    signature = {param.name: param.annotation for param in kernel.params}
    promises = {(kernel.arg_names.index(param),): [["tt.divisibility", 16]] for param in ALIGNED.get(name, [])}
    source = ASTSource(kernel, signature, attrs=promises)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4, "num_stages": 2})


def without_debug_information(ptx: str) -> str:
    ptx = re.sub(r"^\s*\.section\s+\.debug.*?\}", "", ptx, flags=re.MULTILINE | re.DOTALL)
    lines = (line.rstrip() for line in ptx.splitlines())
    return "".join(f"{line}\n" for line in lines if line and not re.match(r"\s*\.(loc|file)\s", line))


def main() -> None:
    for name, value in vars(kernels).items():
        if isinstance(value, triton.JITFunction) and name not in HELPERS:
            compiled = compile_kernel(name)
            header = f"// Dynamic shared memory: {compiled.metadata.shared}\n"
            (HERE / f"{name}.ptx").write_text(header + without_debug_information(compiled.asm["ptx"]))
    (HERE.parent / "containers" / "triton-add.cubin").write_bytes(compile_kernel("add").asm["cubin"])


if __name__ == "__main__":
    main()
