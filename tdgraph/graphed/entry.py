"""`Entry`: the recordings for one kind of call, and when another is worth making."""

from __future__ import annotations

import collections

from tdgraph.graphed.executed import Executed
from tdgraph.graphed.inputs import Inputs
from tdgraph.graphed.variant import Variant
from tdgraph.graphed.varying import VaryingSizes
from tdgraph.static.errors import CannotReplay

MOST_VARIANTS = 4  # for one key
# A key may be recorded this often in quick succession. It earns another recording by so many calls.
MOST_RECORDINGS, _REPLAYS_PER_RECORDING, _PLAIN_CALLS_PER_RECORDING = 12, 50, 2000
_MOST_UNUSED = 3  # recordings in a row that were never replayed
_MOST_FAILURES = 2  # a first one may come from its batch, or from state that is still settling


class Entry:
    """All that is known of the calls with one key."""

    def __init__(self, inputs: Inputs, name: str) -> None:
        self.name, self.varying = name, VaryingSizes(inputs.counted())
        self.variants: list[Variant] = []  # the last one that held comes first
        self.executed: Executed | None = None
        self.refusal: CannotReplay | None = None
        self.plain_because = self.stopped_because = ""
        self.credit: float = MOST_RECORDINGS
        self.calls = self.replays = self.recordings = self.failures = self.unused = 0
        self.misses: collections.Counter[str] = collections.Counter()

    def may_record(self) -> bool:
        if self.unused >= _MOST_UNUSED:
            self.credit, self.unused = 0, _MOST_UNUSED - 1
        self.credit += 1 / _PLAIN_CALLS_PER_RECORDING
        return self.credit >= 1

    def note_recording(self, variant: Variant) -> None:
        self.variants = [variant, *self.variants][:MOST_VARIANTS]
        self.credit, self.unused, self.failures, self.stopped_because = self.credit - 1, self.unused + 1, 0, ""
        self.recordings += 1

    def note_failure(self) -> bool:
        """Whether to give up. While other recordings still serve, it counts as one that is never replayed."""
        self.credit, self.unused, self.failures = self.credit - 1, self.unused + 1, self.failures + 1
        return not self.variants and self.failures >= _MOST_FAILURES

    def note_replay(self, variant: Variant) -> None:
        self.credit, self.unused = min(self.credit + 1 / _REPLAYS_PER_RECORDING, MOST_RECORDINGS), 0
        self.replays += 1
        if self.variants[0] is not variant:
            self.variants.sort(key=lambda other: other is not variant)

    def describe(self) -> list[str]:
        calls = f"{self.calls} calls, {self.replays} of them replays"
        lines = [f"{self.name.capitalize()}: {calls}, from {self.recordings} recording{'s' * (self.recordings != 1)}."]
        for variant in self.variants:
            real, padded = variant.capacities.rows
            sizes = " and ".join(str(list(runner.program.capacities.values())) for runner in variant.capacities.runners)
            share = f" Padding adds {padded / real - 1:.1%} to the inputs." if real else ""
            lines.append(f"  Capacities: {sizes}.{share}")
        lines += [f"  {count} calls were plain, since {reason}." for reason, count in self.misses.items()]
        lines += [f"  Recording has stopped, since {self.stopped_because}."] if self.stopped_because else []
        lines += [f"  Calls are plain, since {self.plain_because}."] if self.plain_because else []
        return lines + ([f"  {self.refusal}"] if self.refusal else [])
