"""Keeps a long prompt from making the passes that it shares with running answers slow."""

LEAST_ROWS, FIRST_ROWS = 32, 128
# A pass with prompt rows may take this long, or this many times as long as one without.
SLOW_PASS_S, PLAIN_PASSES = 0.12, 2


class PromptBudget:
    """How many prompt rows fit that time. A GPU's passes are quick, so there it is soon `most`."""

    def __init__(self, most: int) -> None:
        self.rows, self._most = min(most, FIRST_ROWS), most
        self._plain_s = 0.0

    def note(self, prompt_rows: int, seconds: float) -> None:
        if not prompt_rows:
            self._plain_s = seconds
            return
        allowed_s = max(SLOW_PASS_S, PLAIN_PASSES * self._plain_s)
        # All of the pass's time is put down to the prompt, so this errs on the low side.
        fitting = int(prompt_rows * allowed_s / max(seconds, 1e-6))
        if seconds <= allowed_s:
            self.rows = min(self._most, max(self.rows, fitting))
        elif prompt_rows >= LEAST_ROWS:
            self.rows = min(self._most, max(LEAST_ROWS, fitting))
