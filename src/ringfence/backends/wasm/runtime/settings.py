"""How wasmtime compiles. Code made with one set of these loads under no other."""

import wasmtime
from wasmtime import _ffi as ffi

# Python frees a long chain of objects by recursion, and its own guard sees only a part of that.
WASM_STACK = 64 << 20
# The host's own frames go below the deepest of the module's: wasmtime's, and our callbacks'.
THREAD_STACK = WASM_STACK + (8 << 20)


def configuration() -> wasmtime.Config:
    config = wasmtime.Config()
    ffi.wasmtime_config_async_stack_size_set(config.ptr(), THREAD_STACK)  # It caps the next.
    config.max_wasm_stack = WASM_STACK
    config.wasm_threads = False
    config.wasm_exceptions = True
    config.memory_may_move = False
    config.macos_use_mach_ports = False  # They need a thread, which a fork would lose.
    return config
