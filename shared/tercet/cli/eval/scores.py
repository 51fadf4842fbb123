"""How right and how well calibrated a set of answers is. These classes are also the form of the JSON."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

BINS = 10
_LEAST_PROBABILITY = 1e-15
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Prediction:
    choice: str
    probabilities: dict[str, float]
    label_mass: float


@dataclass(frozen=True)
class Outcome:
    """Of one example."""

    place: str
    label: str
    one_order: Prediction
    averaged: Prediction
    order_agreement: float

    @property
    def depends_on_order(self) -> bool:
        return self.order_agreement < 1 or self.one_order.choice != self.averaged.choice


@dataclass(frozen=True)
class Bin:
    """The answers whose own probability lies in one tenth of the range."""

    count: int
    probability: float
    accuracy: float


@dataclass(frozen=True)
class Scores:
    accuracy: float
    accuracy_interval: tuple[float, float]
    calibration_error: float
    brier_score: float
    log_loss: float
    label_mass: float
    bins: list[Bin]
    confusion: dict[str, dict[str, int]]  # by label, and then by answer


@dataclass(frozen=True)
class Report:
    model: str
    question: str
    options: dict[str, str | None]
    majority_accuracy: float  # of always giving the most common label
    order_sensitivity: float  # the share of the examples whose answer is not the same in every order
    one_order: Scores
    averaged: Scores
    examples: list[Outcome]

    @classmethod
    def of(cls, model: str, question: str, options: dict[str, str | None], outcomes: list[Outcome]) -> "Report":
        labels = [outcome.label for outcome in outcomes]
        return cls(
            model,
            question,
            options,
            max(map(labels.count, options)) / len(labels),
            fmean(outcome.depends_on_order for outcome in outcomes),
            score(labels, [outcome.one_order for outcome in outcomes]),
            score(labels, [outcome.averaged for outcome in outcomes]),
            outcomes,
        )

    @property
    def ways(self) -> dict[str, Scores]:
        return {"one order": self.one_order, "averaged": self.averaged}


def score(labels: Sequence[str], predictions: Sequence[Prediction]) -> Scores:
    pairs, options = list(zip(labels, predictions, strict=True)), predictions[0].probabilities
    binned, confusion = defaultdict(list), {label: dict.fromkeys(options, 0) for label in options}
    for label, one in pairs:
        own = one.probabilities[one.choice]
        binned[min(int(own * BINS), BINS - 1)].append((own, one.choice == label))
        confusion[label][one.choice] += 1
    bins = [Bin(len(own), *map(fmean, zip(*own, strict=True))) for _, own in sorted(binned.items())]
    accuracy = fmean(one.choice == label for label, one in pairs)
    return Scores(
        accuracy=accuracy,
        accuracy_interval=_wilson_interval(accuracy, len(pairs)),
        calibration_error=sum(one.count * abs(one.accuracy - one.probability) for one in bins) / len(pairs),
        brier_score=fmean(
            sum((share - (name == label)) ** 2 for name, share in one.probabilities.items()) for label, one in pairs
        ),
        log_loss=fmean(-math.log(max(one.probabilities[label], _LEAST_PROBABILITY)) for label, one in pairs),
        label_mass=fmean(one.label_mass for one in predictions),
        bins=bins,
        confusion=confusion,
    )


def _wilson_interval(share: float, count: int) -> tuple[float, float]:
    weight = _Z**2 / count
    middle, reach = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (middle - reach) / (1 + weight)), min(1.0, (middle + reach) / (1 + weight))
