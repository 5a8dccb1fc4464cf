"""What a job gets of WASI: arguments, variables, streams and folders. Never the network."""

import contextlib
import ctypes
import errno
import threading
from collections.abc import Iterator, Sequence
from functools import partial

import wasmtime
from wasmtime import _ffi as ffi

from ringfence.backends.wasm.runtime.terms import Launch, Preopen, Reader, Writer
from ringfence.platform import pipes

_CHUNK = 1 << 16


class Unusable(Exception):
    """WASI can't express a part of the launch."""


@contextlib.contextmanager
def granted(store: wasmtime.Store, launch: Launch, preopens: Sequence[Preopen]) -> Iterator[None]:
    config = wasmtime.WasiConfig()
    with config, contextlib.ExitStack() as stack:
        try:
            config.argv = list(launch.argv)
            config.env = launch.env.items()
        except (UnicodeError, wasmtime.WasmtimeError):
            raise Unusable("WASI takes only UTF-8 in arguments and variables") from None
        for each in preopens:
            try:
                config.preopen_dir(each.host, each.guest, each.writable)
            except (UnicodeError, wasmtime.WasmtimeError):
                raise Unusable(f"{each.host!r} can't be opened as a folder") from None
        config.stdout_custom = _guarded(launch.stdout)
        config.stderr_custom = _guarded(launch.stderr)
        if isinstance(launch.stdin, bytes):
            _give_bytes(config, launch.stdin)
        else:
            open_as_stdin = partial(setattr, config, "stdin_file")
            stack.enter_context(pipes.named(open_as_stdin, partial(_pump, launch.stdin)))
        store.set_wasi(config)
        yield


def _guarded(write: Writer) -> "wasmtime._wasi.CustomOutput":
    def on_output(data: bytes) -> int:
        try:
            write(data)
        except Exception:
            return -errno.EPIPE
        return len(data)

    return on_output


def _give_bytes(config: wasmtime.WasiConfig, data: bytes) -> None:
    if data:
        vector = ffi.wasm_byte_vec_t()
        ffi.wasm_byte_vec_new_uninitialized(ctypes.byref(vector), len(data))
        ctypes.memmove(vector.data, data, len(data))
        ffi.wasi_config_set_stdin_bytes(config.ptr(), ctypes.byref(vector))


def _pump(read: Reader, fd: int) -> None:
    """Copy what `read` gives to `fd`, on a thread that ends once `read` returns after the job."""

    def pump() -> None:
        with contextlib.suppress(OSError), open(fd, "wb") as pipe:
            while data := read(_CHUNK):
                pipe.write(data)
                pipe.flush()

    threading.Thread(target=pump, name="wasm-stdin", daemon=True).start()
