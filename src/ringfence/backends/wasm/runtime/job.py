"""One wasm instance, from creation to outcome, on a thread whose stack it can't overflow."""

import queue
import threading
from abc import ABC, abstractmethod

import wasmtime

from ringfence.backends.wasm.runtime.memories import Budget
from ringfence.backends.wasm.runtime.settings import THREAD_STACK
from ringfence.backends.wasm.runtime.terms import BuildError, Launch, Limits, Outcome
from ringfence.backends.wasm.runtime.wasi import Unusable

MAX_MEMORIES = MAX_TABLES = 16
MAX_INSTANCES = 256
MAX_MESSAGE = 1000
_TABLES_SHARE = 16  # They get one part in this many of the cap.
_ELEMENT = 8  # bytes
_starting = threading.Lock()  # The stack size of new threads is the whole process's.

OUT_OF_MEMORY = Outcome("memory", 137, "it needed more memory than the limit allows")
STACK_OVERFLOW = Outcome("stack", 139, "the stack overflowed; recurse less deeply")


class Job(ABC):
    def __init__(self, limits: Limits) -> None:
        cap = limits.memory
        self._for_tables = None if cap is None else cap // _TABLES_SHARE
        self._budget = Budget(None if cap is None else cap - cap // _TABLES_SHARE)
        self._launches: queue.SimpleQueue[Launch | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._started = False  # whether any of the program has run
        self._left: int | None = None  # the status, if it ended by a call to the host
        self._store: wasmtime.Store | None = None
        self._alive = threading.Lock()  # held by whoever needs the instance's memory to stay
        self._thread = threading.Thread(target=self._live, name="wasm-job", daemon=True)
        with _starting:
            usual = threading.stack_size(THREAD_STACK)
            try:
                self._thread.start()
            finally:
                threading.stack_size(usual)

    def run(self, launch: Launch) -> Outcome:
        self._launches.put(launch)
        return self._outcomes.get()

    def discard(self) -> None:
        """Give up a job that hasn't run, or wait until one that has is cleared away."""
        self._launches.put(None)
        self._thread.join()

    def interrupt(self) -> bool:
        """Raise KeyboardInterrupt in the program, if it is of a kind that can take one."""
        return False

    def take_refusal(self) -> bool:
        """Whether it was refused memory since this was last asked."""
        refused, self._budget.refused = self._budget.refused, False
        return refused

    @abstractmethod
    def _prepare(self) -> wasmtime.Store:
        """All that can be done before the launch is known."""

    @abstractmethod
    def _execute(self, store: wasmtime.Store, launch: Launch) -> Outcome: ...

    def _new_store(self, engine: wasmtime.Engine, each_memory: int | None = None) -> wasmtime.Store:
        self._store = wasmtime.Store(engine)
        max_size = self._for_tables
        self._store.set_limits(
            memory_size=-1 if each_memory is None else each_memory,
            table_elements=-1 if max_size is None else max_size // MAX_TABLES // _ELEMENT,
            instances=MAX_INSTANCES,
            tables=MAX_TABLES,
            memories=MAX_MEMORIES if each_memory is None else 1,
        )
        return self._store

    def _live(self) -> None:
        self._budget.charge_this_thread()
        try:
            store = self._prepare()
            if launch := self._launches.get():
                launch.on_start()
                self._outcomes.put(self._execute(store, launch))
        except BaseException as error:
            self._outcomes.put(self._explain(error))
        finally:  # After the outcome, so that nobody waits for it.
            with self._alive:
                if self._store:
                    self._store.close()

    def _leave(self, status: int) -> None:
        self._left = status
        raise wasmtime.WasmtimeError("the program has left")

    def _exited(self, status: int) -> Outcome:
        return OUT_OF_MEMORY if status and self._budget.refused else Outcome("exit", status & 0xFF)

    def _explain(self, error: BaseException) -> Outcome:
        if self._left is not None:
            return self._exited(self._left)
        if isinstance(error, wasmtime.ExitTrap):
            return self._exited(error.code)
        if isinstance(error, Unusable | BuildError):
            return Outcome("invalid", 126, str(error))
        text = str(error)
        # A backtrace comes first, with names of the module's choosing.
        cause = text.rpartition("Caused by:")[2] if "wasm backtrace" in text else text
        cause = " ".join(cause.split())[:MAX_MESSAGE]
        if cause.endswith("call stack exhausted"):
            return STACK_OVERFLOW
        too_large = not self._started and cause.endswith(("memory limits", "table limits"))
        if too_large or self._budget.refused or isinstance(error, MemoryError):
            return OUT_OF_MEMORY
        if self._started or "wasm trap" in cause:
            return self._trapped(cause, text)
        return Outcome("invalid", 126, f"it is not a WASI command that can run here: {cause}")

    def _trapped(self, cause: str, backtrace: str) -> Outcome:
        return Outcome("trap", 134, f"it trapped: {cause.replace('wasm trap: ', '')}")
