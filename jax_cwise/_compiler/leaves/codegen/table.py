"""The launches of a call. Each takes a table: a head, an entry for each job, and their records."""

from collections.abc import Iterator, Sequence

from jax_cwise._compiler.cuda import records
from jax_cwise._compiler.cuda.launch import Launch
from jax_cwise._compiler.cuda.records import Encoded, Field, Record
from jax_cwise._compiler.leaves.codegen.jobs import Job, Jobs, Variant
from jax_cwise._core import native

_LEAST_WORDS = 32


def head(jobs: Jobs, entries: int = 0, followed: bool = False) -> Record:
    """Returns a table's head. If it is `followed` by a launch of ours, that may start early."""
    counts = Field("unsigned", "entries", entries), Field("unsigned", "followed", int(followed))
    return [*jobs.shared, *counts]


def entry(first_block: int = 0, variant: int = 0, record: int = 0) -> Record:
    """Returns a job's entry, which is one word. `record` is the word where its record starts."""
    return [
        Field("unsigned", "first_block", first_block),
        Field("unsigned short", "variant", variant),
        Field("unsigned short", "record", record),
    ]


class Launches:
    """All the launches of a call.

    Attributes:
      variants: The jobs' variants in the order of their numbers, each with one job's record.
      argument_words: The size of the kernel's argument.
    """

    def __init__(self, jobs: Jobs) -> None:
        self.jobs = jobs
        self.head_words = len(records.encode(head(jobs)).words)
        self._most_words = native.ARGUMENT_BYTES // records.WORD_BYTES
        self.variants = {job.variant: job.record for one_pass in jobs.passes for job in one_pass}
        self._numbers: dict[Variant, int] = {x: n for n, x in enumerate(self.variants)}

        runs = [run for one_pass in jobs.passes for run in self._runs(one_pass)]
        self.launches = [self._launch(run, followed=run is not runs[-1]) for run in runs]
        # Calls that differ only in their leaves should share their code. But the driver copies
        # the whole argument at each launch, which takes a microsecond for every 4 KB.
        needed = max(_LEAST_WORDS, *(len(launch.argument.words) for launch in self.launches))
        self.argument_words = min(self._most_words, 1 << (needed - 1).bit_length())

    def _runs(self, jobs: Sequence[Job]) -> Iterator[list[tuple[Job, Encoded]]]:
        """Yields as many jobs at a time as one table holds."""
        run: list[tuple[Job, Encoded]] = []
        words = self.head_words
        for job in jobs:
            encoded = records.encode(job.record)
            if words + 1 + len(encoded.words) > self._most_words:
                yield run
                run, words = [], self.head_words
            run.append((job, encoded))
            words += 1 + len(encoded.words)
        yield run

    def _launch(self, run: Sequence[tuple[Job, Encoded]], followed: bool) -> Launch:
        parts = [records.encode(head(self.jobs, len(run), followed))]
        blocks, word = 0, self.head_words + len(run)
        for job, encoded in run:
            parts.append(records.encode(entry(blocks, self._numbers[job.variant], word)))
            blocks, word = blocks + job.blocks, word + len(encoded.words)
        parts += [encoded for _, encoded in run]
        words = [word for part in parts for word in part.words]
        return Launch(blocks, Encoded(words, [patch for part in parts for patch in part.patches]))
