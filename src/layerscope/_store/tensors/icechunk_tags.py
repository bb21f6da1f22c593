"""Tags a writer's snapshots. Of several ranks, the one whose commit makes a snapshot whole does."""

import itertools
import warnings

from layerscope._errors import LayerscopeWarning, UsageError
from layerscope._store.segments import Origin
from layerscope._store.tensors import index
from layerscope._store.tensors.assembly import Row, Unfinished, assemble_all
from layerscope._store.tensors.backend import index_file
from layerscope._store.tensors.icechunk_names import check_name
from layerscope._store.tensors.icechunk_repo import Repository


class Tagger:
    def __init__(self, repository: Repository, origin: Origin, world_size: int) -> None:
        self._repository, self._origin, self._alone = repository, origin, world_size == 1

    def tag(self, name: str, commit: str, step: int, asked: bool) -> None:
        """The snapshot is safe by now, so a failure here is only a warning."""
        try:
            check_name(name, "tag")
            if not (self._alone or self._completes(commit, step, name if asked else None)):
                return
            branches = self._repository.branch_names()
            numbered = (f"{name}.{number}" for number in itertools.count(2))
            given = next(
                tag
                for tag in itertools.chain([name], numbered)
                if tag not in branches
                and (self._repository.add_tag(tag, commit) or self._marks_step(tag, step))
            )
        except (OSError, UsageError, ValueError) as error:
            problem = f"It has no tag {name!r}: {error}"
        else:
            if given == name or not asked:
                return
            problem = f"The name {name!r} is taken, and a tag never moves, so its tag is {given!r}."
        message = f"The snapshot was kept as version {commit}. {problem}"
        warnings.warn(message, LayerscopeWarning, stacklevel=2)

    def _completes(self, commit: str, step: int, tag: str | None) -> bool:
        """Commits form one line, so the last rank to commit is sure to see all the others."""
        marks = [
            mark
            for mark in map(index.parse_mark, self._repository.index_names(commit))
            if mark and (mark.origin.attempt, mark.step) == (self._origin.attempt, step)
        ]
        own = self._rows([mark for mark in marks if mark.origin == self._origin], tag)
        if all(entry.is_whole for _, entry in own):
            # What another rank merely saved does not make the model's snapshot.
            return self._origin.rank == 0 or (tag is not None and bool(own))
        others = self._rows([mark for mark in marks if mark.origin != self._origin], tag)
        tensors = assemble_all(own + others).values()
        return not any(isinstance(item, Unfinished) and item.missing for item in tensors)

    def _rows(self, marks: list[index.Mark], tag: str | None) -> list[Row]:
        rows = []
        for mark in marks:
            table = index.decode(mark, self._repository.folder.read(index_file(mark.name)))
            if tag is None or tag in table["tag"][:1].to_pylist():
                rows += [(mark, entry) for entry in index.entries_of(table)]
        return rows

    def _marks_step(self, tag: str, step: int) -> bool:
        """Tell whether another rank has given this snapshot the tag already."""
        if self._alone or tag not in self._repository.tag_names():
            return False
        held = self._repository.commit(self._repository.tagged(tag)).contents
        if held is None or held.attempt != self._origin.attempt:
            return False
        return held.first_step <= step <= held.step
