"""The posterior with a learning rate on its likelihood."""

from dataclasses import dataclass, replace
from typing import Any

from numpyro_mgp.errors import check_positive
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.methods.bayes import Bayes


@dataclass(frozen=True, eq=False)
class Gibbs(Bayes):
    """The posterior in which every data term is multiplied by ``learning_rate``.

    A loss is a model whose data site is ``numpyro.factor(name, -loss)``, with a term for
    each row. The prior is left alone. The other options are those of `Bayes`.
    """

    learning_rate: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("learning_rate", self.learning_rate)

    def request(self) -> Request:
        return replace(super().request(), learning_rate=self.learning_rate)

    def labels(self, bagged: bool) -> dict[str, Any]:
        return {
            "method": "bagged Gibbs" if bagged else "Gibbs",
            "learning_rate": self.learning_rate,
        }
