"""Reading another log as a model or an embedded batch read its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from mf_scale.data.names import ColumnNames
from mf_scale.data.schema import Schema
from mf_scale.data.store import Part, Store
from mf_scale.embedding.embedded import Source
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.summaries import Summaries, checksum_of_maps
from mf_scale.errors import InputError
from mf_scale.model.inputs import as_batches

AnySource = TypeVar("AnySource", bound=Source)


class Encoding(NamedTuple):
    """How a model reads populations: its feature maps, its columns, and its context's width."""

    maps: tuple[Embedder, Moments]
    schema: Schema | None
    names: ColumnNames
    context: int

    def made(self, summaries: Summaries) -> bool:
        return checksum_of_maps(self.maps) == checksum_of_maps(summaries.maps)

    def require_context(self, source: Source) -> None:
        if source.context.shape[1] != self.context:
            raise InputError(
                f"data has {source.context.shape[1]} context columns, but the model was fitted on "
                f"{self.context}; give the same context as in training."
            )

    def _differs_from(self, store: Store) -> bool:
        pairs = zip(self.names, store.names, strict=True)
        return any(own and theirs and own != theirs for own, theirs in pairs)

    def matched(self, source: AnySource) -> AnySource:
        """The agents, with a table's columns matched to the model's by name."""
        if isinstance(source, Summaries) or (
            self.schema is None and not self._differs_from(source)
        ):
            return source
        return cast(AnySource, Store(_MatchedParts(cast(Store, source), self)))


@dataclass(frozen=True)
class _MatchedParts:
    store: Store
    encoding: Encoding

    def __iter__(self) -> Iterator[Part]:
        for name, part in self.store.parts:
            matched = as_batches(part, self.encoding, None, "auto")[0]
            matched.schema, matched.names = self.encoding.schema, self.encoding.names
            yield name, matched
