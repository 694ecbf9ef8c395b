"""The ways in which models write a tool call, one a file."""

from dllm_backend.text.syntaxes.base import Syntax
from dllm_backend.text.syntaxes.gemma import Gemma
from dllm_backend.text.syntaxes.hermes import Hermes
from dllm_backend.text.syntaxes.sections import Sections
from dllm_backend.text.syntaxes.tags import Tags

SYNTAXES: tuple[type[Syntax], ...] = Hermes, Gemma, Sections, Tags
