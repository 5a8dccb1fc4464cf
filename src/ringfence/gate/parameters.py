"""A function's parameters as a validator and a JSON schema."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from ringfence.errors import PolicyError
from ringfence.gate import payload
from ringfence.gate.refusal import describe
from ringfence.policy.kinds import quote

_MAX_PROBLEMS = 5


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and a model pays for them in tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Parameters:
    def __init__(self, name: str, function: Callable[..., object]) -> None:
        self._name = name
        self._function = function
        try:
            self._parameters = inspect.signature(function, eval_str=True).parameters
            # The real names are aliases, since pydantic keeps some, such as `schema`, for itself.
            fields: dict[str, Any] = {
                f"p{index}": _field(parameter)
                for index, parameter in enumerate(self._parameters.values())
            }
            self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema: dict[str, Any] = self._model.model_json_schema(schema_generator=_Untitled)
        except (NameError, TypeError, ValueError, PydanticUserError) as error:
            raise PolicyError(f"{name} can't be a tool: {error}") from error
        self.schema.pop("title", None)
        self._fields = dict(zip(self._parameters, fields, strict=True))
        kinds = [(name, parameter.kind) for name, parameter in self._parameters.items()]
        self._positional = [name for name, kind in kinds if kind != inspect.Parameter.KEYWORD_ONLY]
        self._unnamed = [name for name, kind in kinds if kind == inspect.Parameter.POSITIONAL_ONLY]

    def validate(self, arguments: object, positional: Sequence[object]) -> dict[str, Any]:
        """The values that the function will get, defaults included; none is the caller's object."""
        if not isinstance(arguments, Mapping):
            raise payload.invalid("must be a JSON object of names and values")
        if len(positional) > len(self._positional):
            raise self._wrong([f"it takes at most {len(self._positional)} by position"])
        named = dict(zip(self._positional, positional, strict=False))
        if twice := [f"{name}: given twice" for name in named if name in arguments]:
            raise self._wrong(twice)
        named.update(arguments)
        text = payload.encode_arguments(named)
        if unknown := [name for name in named if name not in self._fields]:
            raise self._wrong([f"{quote(name)} is unknown" for name in unknown[:_MAX_PROBLEMS]])
        try:
            values = self._model.model_validate_json(text, strict=True)
            return {name: _eager(getattr(values, field)) for name, field in self._fields.items()}
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
            raise self._wrong(
                [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems]
            ) from None
        except Exception as error:  # From a validator of the user's.
            raise self._wrong([describe(error)]) from None

    def bind(self, values: dict[str, Any]) -> Callable[[], object]:
        named = dict(values)
        unnamed = [named.pop(name) for name in self._unnamed]
        return partial(self._function, *unnamed, **named)

    def _wrong(self, problems: list[str]) -> Exception:
        known = ", ".join(self._parameters) or "no arguments"
        return payload.invalid(
            f"of {self._name} are wrong: {'; '.join(problems)}. It takes {known}"
        )


def _eager(value: object) -> object:
    """pydantic validates an `Iterable` only as it is read, and it can be read only once."""
    return list(value) if isinstance(value, Iterator) else value


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"{parameter} would let any argument through; name each one")
    hint = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[hint, Field(alias=parameter.name)], default
