"""Turns clang 22's optimised IR into assembly with one of AMD's own code generators, through LLVM's C interface.

Usage: generator.py LIBRARY TARGET INPUT OUTPUT
"""

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any

TRIPLE = b"amdgcn-amd-amdhsa"
AGGRESSIVE, POSITION_INDEPENDENT, DEFAULT_MODEL, ASSEMBLY = 3, 2, 0, 0

# What clang 22 writes and an earlier LLVM cannot read. All are facts for the optimiser, which has already run.
NEWER_SYNTAX = (
    (r" captures\([^)]*\)", ""),
    (r" initializes\((\([^)]*\)(, )?)+\)", ""),
    (r" (samesign|nocreateundeforpoison|dead_on_return)\b", ""),
    (r", (errnomem|target_mem\d): \w+", ""),
    (r"\bgetelementptr( inbounds)?( nusw)?( nuw)?", r"getelementptr\1"),
    (r"\b(fpext|fptrunc)( (contract|afn|nnan|ninf|nsz|arcp|reassoc))+", r"\1"),
    (r"(?m)^target datalayout.*$", ""),
    (r'"target-features"="[^"]*"', ""),  # the chip's name implies them
)


def _load(library: str) -> ctypes.CDLL:
    """Lazily, which ctypes itself never does: see scripts/test-rocm."""
    system = ctypes.CDLL(None)
    system.dlopen.restype, system.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    if not (handle := system.dlopen(library.encode(), os.RTLD_LAZY)):
        sys.exit(system.dlerror().decode())
    return ctypes.CDLL(library, handle=handle)


def generate(library: str, target: str, ir: str, output: str) -> None:
    llvm = _load(library)

    def call(name: str, *arguments: object, returns: Any = ctypes.c_void_p) -> Any:
        function = getattr(llvm, f"LLVM{name}")
        function.restype = returns
        result = function(*arguments)
        return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result

    def checked(name: str, *arguments: object) -> None:
        message = ctypes.c_char_p()
        if call(name, *arguments, ctypes.byref(message), returns=ctypes.c_int):
            sys.exit(f"{library}: {(message.value or b'').decode()}")

    for part in ("TargetInfos", "Targets", "TargetMCs", "AsmPrinters", "AsmParsers"):
        call(f"InitializeAll{part}")
    for pattern, replacement in NEWER_SYNTAX:
        ir = re.sub(pattern, replacement, ir)
    text = ir.encode()
    buffer = call("CreateMemoryBufferWithMemoryRangeCopy", text, ctypes.c_size_t(len(text)), b"ir")
    module, architecture = ctypes.c_void_p(), ctypes.c_void_p()
    checked("ParseIRInContext", call("ContextCreate"), buffer, ctypes.byref(module))
    checked("GetTargetFromTriple", TRIPLE, ctypes.byref(architecture))
    options = (AGGRESSIVE, POSITION_INDEPENDENT, DEFAULT_MODEL)
    machine = call("CreateTargetMachine", architecture, TRIPLE, target.encode(), b"", *options)
    checked("TargetMachineEmitToFile", machine, module, output.encode(), ASSEMBLY)


if __name__ == "__main__":
    generate(sys.argv[1], sys.argv[2], Path(sys.argv[3]).read_text(), sys.argv[4])
