"""Run-time guards on every route to an attribute or a module.

This file's text runs in the sandbox, ahead of `runtime`'s, so it stands alone, keeps to Python 3.9,
and imports only what is built in.
"""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

GUARDS = ("_getattr_", "_write_", "_place_", "_super_", "_match_")
REFUSED_BUILTINS = frozenset("eval exec compile open globals locals breakpoint help".split())
_PLAIN_BUILTINS = """
    abs aiter all anext any ascii bin bool bytearray bytes callable chr classmethod complex dict
    dir display divmod enumerate filter float format frozenset hash hex id input int isinstance
    issubclass iter len list map max memoryview min next object oct ord pow print property range
    repr reversed round set slice sorted staticmethod str sum super tuple type zip Ellipsis
    NotImplemented __build_class__
""".split()
# These evaluate text, or hand out attributes wholesale.
_REFUSED_FUNCTIONS = frozenset(
    """typing.get_type_hints typing.ForwardRef typing.evaluate_forward_ref annotationlib.ForwardRef
    annotationlib.get_annotations inspect.get_annotations inspect.getattr_static inspect.getmembers
    inspect.getmembers_static builtins.__import__ io.open _io.open""".split()
)
_ALWAYS = ("__future__", "ringfence_tools")
_FORMATTERS = ("format", "format_map")
_MATCHES_SELF = 1 << 22

_Module = type(sys)
_Builtin = type(len)
_Function = type(lambda: None)
_Frame, _Code = type(sys._getframe()), type(sys._getframe().f_code)


def _refused(name: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise PermissionError(f"restricted code can't use {name}")

    return refuse


class Guards:
    """All the ways from an object to its attributes, and from a name to a module."""

    def __init__(self, modules: tuple[str, ...], hidden: list[str]) -> None:
        self.modules, self.hidden = modules, frozenset(hidden)
        self.listed = tuple(f"{name}." for name in (*modules, *_ALWAYS))
        self.members: dict[tuple[object, str], tuple[object, object]] = {}
        self.stand_ins: dict[tuple[object, ...], type] = {}
        self.read = self.reader()
        self.builtins: dict[str, Any] = {name: _refused(name) for name in REFUSED_BUILTINS}
        self.builtins.update(
            getattr=self.getattr,
            hasattr=self.hasattr,
            vars=self.vars,
            setattr=lambda thing, name, value: setattr(self.write(thing), self.name(name), value),
            delattr=lambda thing, name: delattr(self.write(thing), self.name(name)),
        )

    def all_builtins(self) -> dict[str, Any]:
        real = vars(builtins)
        return {
            **{name: real[name] for name in _PLAIN_BUILTINS if name in real},
            **{n: v for n, v in real.items() if type(v) is type and issubclass(v, BaseException)},
            **self.builtins,
            "exit": sys.exit,
            "quit": sys.exit,
            "_getattr_": self.read,
            "_write_": self.write,
            "_super_": self.inherited,
            "_place_": self.place,
            "_match_": lambda *entries: Patterns(self, entries),
        }

    def name(self, name: str) -> str:
        if not issubclass(type(name), str):
            raise TypeError(f"attribute name must be string, not {type(name).__name__!r}")
        name = str.__str__(name)  # A subclass could lie about how it starts.
        if name.startswith("_") or name in self.hidden:
            raise AttributeError(f"restricted code can't use the attribute {name!r}")
        return name

    def reader(self) -> Any:
        member, vet = self.member, self.vet
        plain = frozenset((list, dict, set, tuple, int, float, bytes))
        suspect = (_Module, _Frame, _Code)

        def read(thing: Any, name: str) -> Any:
            """Guarded `thing.name`, for a name that has been checked. Every attribute access calls
            this.
            """
            kind = type(thing)
            if type(kind) is type and kind in plain:  # Another metaclass could feign equality.
                return getattr(thing, name)
            if issubclass(kind, _Module):
                return member(thing, name)
            value = getattr(thing, name)
            if name in _FORMATTERS or issubclass(type(value), suspect):
                return vet(value)
            return value

        return read

    def getattr(self, thing: object, name: str, *default: object) -> Any:
        try:
            return self.read(thing, self.name(name))
        except AttributeError:
            if not default:
                raise
            return default[0]

    def hasattr(self, thing: object, name: str) -> bool:
        return self.getattr(thing, name, self) is not self

    def vars(self, *things: object) -> dict[str, Any]:
        """Guarded `vars`: a copy with only what attribute access would reach."""
        if not things:
            raise PermissionError("restricted code can't use vars without an argument")
        return self.reachable(things[0], list(vars(*things)))

    def reachable(self, thing: object, names: list[str]) -> dict[str, Any]:
        found = ((name, self.getattr(thing, name, self)) for name in names)
        return {name: value for name, value in found if value is not self}

    def write(self, thing: Any) -> Any:
        if issubclass(type(thing), _Module):
            raise AttributeError(f"restricted code can't change the module {thing.__name__!r}")
        return thing

    def place(self, thing: Any, name: str) -> Any:
        """For `+=`, which reads the attribute unguarded and shows it to the other operand."""
        if name in _FORMATTERS:
            self.require_plain(thing, name)
        return self.write(thing)

    def require_plain(self, thing: object, name: str) -> None:
        """Refuse an attribute whose guarded value differs from its real one."""
        value = getattr(thing, name, None)
        if value is not None and self.vet(value) is not value:
            raise AttributeError(f"restricted code can use this {name!r} only after a dot")
        if value is not None and issubclass(type(thing), _Module):
            self.member(thing, name)

    def inherited(self, parent: object, name: str) -> Any:
        if type(parent) is not super:
            raise AttributeError(f"restricted code can use {name!r} only on the real super()")
        return getattr(parent, name)

    def is_listed(self, name: str) -> bool:
        return f"{name}.".startswith(self.listed)

    def leads_to_listed(self, name: str) -> bool:
        return self.is_listed(name) or any(each.startswith(f"{name}.") for each in self.listed)

    def unlisted(self, name: str) -> str:
        return f"restricted code can't reach {name!r}; add it to allow_imports"

    def member(self, module: Any, name: str) -> Any:
        value = getattr(module, name)
        known = self.members.get((module, name))
        if known is None or known[0] is not value:
            if not _any_name(module, lambda each: self.leads_to_listed(f"{each}.{name}")):
                raise AttributeError(self.unlisted(module.__name__))
            known = self.members[module, name] = value, self.vet(value)
        return known[1]

    def vet(self, value: Any) -> Any:
        """Return `value`, or the guarded replacement that restricted code gets for it."""
        kind = type(value)
        if issubclass(kind, _Module):
            if not _any_name(value, self.leads_to_listed):
                raise AttributeError(self.unlisted(value.__name__))
        elif kind is _Frame or kind is _Code:
            raise AttributeError("restricted code can't look into frames or code objects")
        elif value is str.format or value is str.format_map:
            return lambda text, /, *a, **k: self.vet(value.__get__(text))(*a, **k)
        elif kind is _Builtin and issubclass(type(value.__self__), str):
            text = str.__str__(value.__self__)
            if value.__name__ == "format" and _may_name_attributes(text):
                return lambda *values, **named: self.render(text, values, named, [0])
            if value.__name__ == "format_map" and _may_name_attributes(text):
                return lambda named: self.render(text, (), named, [0])
        elif issubclass(kind, (_Builtin, _Function, type)):
            return self.substitute(f"{getattr(value, '__module__', '')}.{value.__name__}", value)
        return value

    def substitute(self, name: str, real: Any) -> Any:
        module, _, last = name.rpartition(".")
        if name in _REFUSED_FUNCTIONS:
            return _refused(name)
        if module == "builtins":
            return self.builtins.get(last, real)
        if name == "operator.attrgetter":
            return self.attrgetter
        if name == "operator.methodcaller":
            return lambda name, /, *a, **k: lambda thing: self.getattr(thing, name)(*a, **k)
        if name == "functools.wraps":
            return lambda wrapped, *a, **k: lambda it: self.update_wrapper(it, wrapped, *a, **k)
        if name == "functools.update_wrapper":
            return self.update_wrapper
        if name in ("functools.singledispatch", "functools.singledispatchmethod"):
            return lambda function: _without_eval(real(function))
        if name == "collections.UserString":
            real.format = lambda it, /, *a, **k: self.read(it.data, "format")(*a, **k)
            real.format_map = lambda it, named: self.read(it.data, "format_map")(named)
        if name == "string.Formatter":
            real.get_field = lambda it, field, values, named: self.field(
                field, lambda key: it.get_value(key, values, named)
            )
        return real

    def update_wrapper(
        self, wrapper: object, wrapped: object, assigned: Any = None, updated: Any = None
    ) -> Any:
        functools = sys.modules["functools"]
        lists = [
            usual
            if given is None
            else [n if n in usual else self.name(n) for n in map(str.__str__, given)]
            for given, usual in (
                (assigned, functools.WRAPPER_ASSIGNMENTS),
                (updated, functools.WRAPPER_UPDATES),
            )
        ]
        return functools.update_wrapper(self.write(wrapper), wrapped, *lists)

    def attrgetter(self, first: str, /, *others: str) -> Any:
        def follow(thing: object, path: str) -> Any:
            for name in path.split("."):
                thing = self.getattr(thing, name)
            return thing

        if others:
            return lambda thing: tuple(follow(thing, path) for path in (first, *others))
        return lambda thing: follow(thing, first)

    def field(self, field: str, look_up: Any) -> tuple[Any, object]:
        first, steps = _string.formatter_field_name_split(field)
        value = look_up(first)
        for is_attribute, key in steps:
            value = self.getattr(value, key) if is_attribute else value[key]
        return value, first

    def render(self, text: str, values: tuple[object, ...], named: Any, count: list[int]) -> str:
        """`str.format`, whose fields can name attributes. `count` numbers the empty ones."""

        def look_up(key: str | int) -> object:
            if key == "":
                key, count[0] = count[0], count[0] + 1
            return values[key] if isinstance(key, int) else named[key]

        parts = []
        for literal, field, spec, conversion in _string.formatter_parser(text):
            parts.append(literal)
            if field is not None:
                value = self.field(field, look_up)[0]
                if conversion:
                    value = f"{{!{conversion}}}".format(value)
                parts.append(format(value, self.render(spec, values, named, count)))
        return "".join(parts)

    def load(
        self, name: str, scope: Any = None, _: Any = None, wanted: Any = (), level: int = 0
    ) -> Any:
        """`__import__`, which the code can't name."""
        if wanted is not None and not wanted:
            # No import statement calls this way. C code does, such as time.strptime, and ignores
            # the result.
            __import__(name)
            return None
        for each in [f"{name}.{member}" for member in wanted or ()] or [name]:
            if level or not self.is_listed(each):
                raise ImportError(self.unlisted(name), name=name)
        module = __import__(name, None, None, wanted or ())
        if not wanted:
            return module
        taken = _Module(name)
        if wanted == ("*",):
            names = getattr(module, "__all__", None) or list(vars(module))
            vars(taken).update(self.reachable(module, names))
            return taken
        for member in wanted:
            if not hasattr(module, member):
                raise ImportError(f"cannot import name {member!r} from {name!r}", name=name)
            try:
                setattr(taken, member, self.getattr(module, member))
            except AttributeError as error:
                raise ImportError(str(error), name=name) from None
        return taken

    def stand_in(self, real: Any, positional: int, keywords: tuple[str, ...]) -> Any:
        """A class for a pattern. It matches as `real` does, unless that would pass a guard."""
        if not isinstance(real, type) or not (positional or keywords):
            return real
        order = getattr(real, "__match_args__", None)
        key = (real, order, positional, keywords)
        if key not in self.stand_ins:
            by_position = tuple(map(self.name, (order or ())[:positional]))

            def matches(_: type, subject: object) -> bool:
                if not isinstance(subject, real):
                    return False
                for name in (*by_position, *keywords):
                    if name in _FORMATTERS or issubclass(type(subject), _Module):
                        self.require_plain(subject, name)
                return True

            kind = type("Pattern", (type,), {"__instancecheck__": matches})
            if order is None and real.__flags__ & _MATCHES_SELF:
                self.stand_ins[key] = kind(real.__name__, (int,), {})
            else:
                self.stand_ins[key] = kind(real.__name__, (), {"__match_args__": by_position})
        return self.stand_ins[key]


def _may_name_attributes(text: str) -> bool:
    """Whether a format string needs guarding. "{:.2f}" doesn't."""
    try:
        return "." in text and any(
            "." in (field or "") or _may_name_attributes(spec or "")
            for _, field, spec, _ in _string.formatter_parser(text)
        )
    except (ValueError, RecursionError):
        return True


def _without_eval(generic: Any) -> Any:
    """A single-dispatch function whose `register` doesn't evaluate annotations that are text."""
    dispatcher = getattr(generic, "dispatcher", generic)
    real = dispatcher.register

    def register(cls: Any, func: Any = None) -> Any:
        hints = func is None and not isinstance(cls, type) and getattr(cls, "__annotations__", None)
        if not hints:
            return (lambda later: real(cls, later)) if func is None else real(cls, func)
        hint = next(iter(hints.values()))
        if isinstance(hint, str):
            scope = getattr(cls, "__globals__", {})
            hint = scope.get(hint, getattr(builtins, hint, None))
            if not isinstance(hint, type):
                raise PermissionError(
                    "restricted code can't evaluate an annotation; pass the type to register"
                )
        return real(hint, cls)

    dispatcher.register = register
    return generic


def _any_name(module: Any, test: Any) -> bool:
    """A module may go by several names, as posixpath does by os.path."""
    return test(module.__name__) or any(
        test(name) for name, each in list(sys.modules.items()) if each is module
    )


class Patterns:
    """The classes and dotted values of one `match`, as `p0`, `p1` and so on."""

    def __init__(self, guards: Guards, entries: tuple[Any, ...]) -> None:
        self.guards, self.entries = guards, entries

    def __getattr__(self, name: str) -> Any:
        if not name[1:].isdigit():
            raise AttributeError(name)
        find, *reads = self.entries[int(name[1:])]
        return self.guards.stand_in(find(), reads[0], tuple(reads[1:])) if reads else find()
