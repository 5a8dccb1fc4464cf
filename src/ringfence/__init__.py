"""Run what an AI agent wrote so that a wrong action is never a catastrophe."""

__version__ = "0.1.0"

# Names load on first use, so that importing the package costs next to nothing.
_HOMES = {
    "Busy": "errors",
    "Change": "result",
    "Conflict": "errors",
    "Denied": "errors",
    "Event": "events",
    "Policy": "policy",
    "PolicyError": "errors",
    "Process": "sandbox.blocking",
    "Result": "result",
    "RingfenceError": "errors",
    "RunFailed": "errors",
    "Sandbox": "sandbox.blocking",
    "SandboxError": "errors",
    "Unavailable": "errors",
    "run": "sandbox.blocking",
    "run_code": "sandbox.blocking",
    "run_many": "batch",
}
del _HOMES["Change"], _HOMES["Conflict"], _HOMES["Denied"]
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringfence' has no attribute {name!r}")
    value = getattr(__import__(f"ringfence.{_HOMES[name]}", fromlist=[name]), name)
    globals()[name] = value
    return value
