"""How a model sets its reasoning apart from its answer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from dllm_backend.tools.markers import Markers

# Where an answer starts: before a thought that the model may write, inside one, or after one.
Place = Literal["before", "inside", "after"]


@dataclass(frozen=True, slots=True)
class Thought:
    opening: str
    closing: str
    header: str = ""  # plain text that follows the opening

    def place_after(
        self, prompt: Sequence[int], tail: str, markers: Markers, stops: Collection[int]
    ) -> Place:
        """`tail` is the text of the prompt's last few tokens."""
        if tail.rstrip().endswith(self.closing):
            return "after"
        if self.opening not in markers.ids:
            return "inside" if tail.rstrip().endswith(self.opening) else "before"
        opening = markers.ids[self.opening]
        bounds = {opening, markers.ids.get(self.closing), *stops}
        last = next((token for token in reversed(prompt) if token in bounds), None)
        return "inside" if last == opening else "before"


THOUGHTS = Thought("<|channel>", "<channel|>", "thought\n"), Thought("<think>", "</think>")
