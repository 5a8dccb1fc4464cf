"""Run what an AI agent wrote so that a wrong action is never a catastrophe."""

__version__ = "0.1.0"

TYPE_CHECKING = False  # Importing `typing` would cost more than all the rest of this file.
if TYPE_CHECKING:
    from ringfence.batch import run_many as run_many
    from ringfence.errors import Busy as Busy
    from ringfence.errors import Conflict as Conflict
    from ringfence.errors import Denied as Denied
    from ringfence.errors import PolicyError as PolicyError
    from ringfence.errors import RingfenceError as RingfenceError
    from ringfence.errors import RunFailed as RunFailed
    from ringfence.errors import SandboxError as SandboxError
    from ringfence.errors import Unavailable as Unavailable
    from ringfence.events import Event as Event
    from ringfence.gate import Gate as Gate
    from ringfence.policy import Policy as Policy
    from ringfence.policy import Secret as Secret
    from ringfence.result import Change as Change
    from ringfence.result import Result as Result
    from ringfence.sandbox.sync import Process as Process
    from ringfence.sandbox.sync import Sandbox as Sandbox
    from ringfence.sandbox.sync import run as run
    from ringfence.sandbox.sync import run_code as run_code

# Names load on first use, so that importing the package costs next to nothing.
_MODULES = {
    "batch": "run_many",
    "errors": "Busy Conflict Denied PolicyError RingfenceError RunFailed SandboxError Unavailable",
    "events": "Event",
    "gate": "Gate",
    "policy": "Policy Secret",
    "result": "Change Result",
    "sandbox.one_shot": "run run_code",
    "sandbox.sync": "Process Sandbox",
}
_NAMES_AT_HOME = {"run": "run_blocking", "run_code": "run_code_blocking"}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "aio":
            return __import__("ringfence.aio", fromlist=["run"])
        if name not in _HOMES:
            raise AttributeError(f"module 'ringfence' has no attribute {name!r}")
        module = __import__(f"ringfence.{_HOMES[name]}", fromlist=["__name__"])
        value = getattr(module, _NAMES_AT_HOME.get(name, name))
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
