"""What `patch` did to a model."""

import collections
import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class Report:
    """Print it for a summary, in which the layers' numbers are `*`.

    Attributes:
        replaced: By a module's name, the kernels that now do its work.
        left: By a module's name, why it still runs its own code.
    """

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for heading, modules in ("Replaced", self.replaced), ("Left", self.left):
            counts = collections.Counter(
                (re.sub(r"\b\d+\b", "*", name), note) for name, note in modules.items()
            )
            lines.append(f"{heading}:")
            lines += [f"{count:5} {name}: {note}" for (name, note), count in counts.items()]
        return "\n".join(lines)
