"""What every kernel has, and the two kernels that do not depend on distance."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.storage import Tree

KERNELS: dict[str, type["Kernel"]] = {}


@dataclass(frozen=True)
class Kernel:
    """variance * k(x / lengthscale, x' / lengthscale). Without a lengthscale, the data decides.

    The methods of subclasses describe k alone. Their callers apply the lengthscale and the variance.
    Half of an inner kernel sees only the columns in its `focus`. If that is None, the data may choose some.
    """

    name: ClassVar[str]
    lengthscale: tuple[float, ...] | None = None
    variance: float = 1.0
    focus: tuple[int, ...] | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNELS[cls.name] = cls

    def formula(self, x: Any, y: Any) -> Any:
        """k(x, y) for two KeOps lazy tensors."""
        raise NotImplementedError

    def diagonal(self, x: Tensor) -> Tensor:
        """k(x_i, x_i) for each row."""
        raise NotImplementedError

    def unscaled(self) -> Self:
        return replace(self, lengthscale=None, variance=1.0)

    def with_lengthscale(self, lengthscale: Any) -> Self:
        return replace(self, lengthscale=tuple(np.ravel(lengthscale).tolist()))

    def lengthscales(self, width: int, argument: str) -> np.ndarray:
        """One lengthscale for each of `width` input columns."""
        assert self.lengthscale is not None
        if len(self.lengthscale) not in (1, width):
            raise InputError(
                f"{argument} has {len(self.lengthscale)} lengthscales, but its input has {width} "
                "columns; give one for all, or one for each."
            )
        return np.broadcast_to(self.lengthscale, width).astype(np.float64)

    def to_tree(self) -> Tree:
        """This is also the dict by which a user can name the kernel."""
        lengthscale = None if self.lengthscale is None else list(self.lengthscale)
        tree = {"name": self.name, "lengthscale": lengthscale, "variance": self.variance}
        return tree | ({"focus": list(self.focus)} if self.focus else {})

    @staticmethod
    def from_tree(tree: Tree) -> "Kernel":
        lengthscale = tree["lengthscale"] and tuple(tree["lengthscale"])
        focus = tuple(tree.get("focus", ())) or None
        return KERNELS[tree["name"]](lengthscale, tree["variance"], focus)


class Linear(Kernel):
    """k(x, y) = x . y."""

    name = "linear"

    def formula(self, x: Any, y: Any) -> Any:
        return x | y

    def diagonal(self, x: Tensor) -> Tensor:
        return x.square().sum(1)


class ReLU(Kernel):
    """The inner kernel of the deep-sets form. It is defined by the features of `GatedEmbedder`."""

    name = "relu"
