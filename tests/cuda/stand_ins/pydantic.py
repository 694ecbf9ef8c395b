"""For `make gpu-check` on a machine without pydantic: holds fields, and validates nothing."""

import copy
import typing


class Field:
    def __init__(self, default=..., **rules):
        self.default, self.annotation = default, None

    def is_required(self):
        return self.default is ...


class BaseModel:
    model_fields = {}

    def __init_subclass__(cls):
        cls.model_fields = dict(cls.model_fields)
        for name, kind in typing.get_type_hints(cls).items():
            if (
                name in vars(cls).get("__annotations__", ())
                and typing.get_origin(kind) is not typing.ClassVar
            ):
                value = vars(cls).get(name, ...)
                cls.model_fields[name] = value if isinstance(value, Field) else Field(value)
                cls.model_fields[name].annotation = kind

    def __init__(self, **values):
        vars(self).update({name: field.default for name, field in self.model_fields.items()})
        vars(self).update(values)

    @classmethod
    def model_validate(cls, values):
        return cls(**values)

    def model_copy(self, update):
        vars(changed := copy.copy(self)).update(update)
        return changed


def decorator(*names, **options):
    return lambda function: function


field_validator = model_validator = AfterValidator = BeforeValidator = decorator
ConfigDict, ValidationError = dict, ValueError
