"""The view of the embedding that leaves out what sampling noise explains."""

from typing import Self

from torch import Tensor
from torch.nn.functional import pad

from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.views.base import Request, View
from mf_scale.embedding.views.directions import clearest_directions, leading
from mf_scale.storage.records import stored

PRUNED = "pruned"


@stored(view="denoised")
class DenoisedView(View):
    """The directions with most signal for their noise, each weighted by its share of signal."""

    name, removes_noise, may_be_pruned = "denoised", True, True

    @property
    def option(self) -> str:
        return self.name if self.kept is None else PRUNED

    def reduce(self, centred: Tensor, request: Request) -> tuple[Self, Tensor]:
        noise, rank = request.summaries.noise, request.rank
        variances, directions, signal = clearest_directions(
            centred, self._own(noise.factor.to(centred)), noise.draws
        )
        if not isinstance(rank, int):
            most = self.most_directions(len(request.states))
            rank = min(leading(signal.square() * variances), most)
        view = self.onto(directions, rank)
        return view, pad(signal, (0, view.summary_width - len(signal)), value=float(signal.min()))


@stored(view="focused")
class FocusedView(DenoisedView):
    """The same for the features that see only the inner kernel's focus, if it has one."""

    name, may_be_pruned = "focused", False

    @property
    def option(self) -> str:
        return self.name

    @staticmethod
    def features_of(embedder: Embedder) -> Tensor | None:
        if isinstance(embedder, FourierEmbedder) and embedder.kernel.focus:
            return embedder.in_focus
        return None
