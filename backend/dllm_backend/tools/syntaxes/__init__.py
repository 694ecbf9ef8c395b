"""The ways in which models write a tool call, one per file."""

from dllm_backend.tools.syntaxes.base import Syntax
from dllm_backend.tools.syntaxes.gemma import Gemma
from dllm_backend.tools.syntaxes.hermes import Hermes
from dllm_backend.tools.syntaxes.sections import Sections
from dllm_backend.tools.syntaxes.tags import Tags

SYNTAXES: tuple[type[Syntax], ...] = Hermes, Gemma, Sections, Tags
