"""The sums behind the scores, rank histograms and spectra, gathered one start and lead at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.axes import LEAD
from ..data.series import Series
from ..storage import ranks
from . import metrics
from .area import Area
from .cases import Cases
from .channels import pooling
from .climatology import Climate
from .events import Events, reliability_terms
from .example import Example
from .forecasts import Forecasts
from .intervals import Scores, blocks_of, with_intervals
from .tally import Tally


class Sums:
    """Terms have a first axis of forecasts: the one that is scored, persistence and, if there is one, climatology."""

    def __init__(self, forecasts: Forecasts, cases: Cases, area: Area, events: Events, example: Example):
        self.forecasts, self.cases, self.area, self.events, self.example = forecasts, cases, area, events, example
        self.climatology, self.pooling = forecasts.climatology(events), pooling(forecasts.layout)
        self.blocks = np.full(cases.due.shape, -1, np.int8)
        for column, due in enumerate(cases.due.T):
            self.blocks[due, column] = blocks_of(cases.runs[due], cases.times[due], cases.leads[column])

    def add(self, tally: Tally, progress: bool) -> None:
        """Add this process's share of the starts."""
        cases, share = self.cases, ranks.share(len(self.cases))
        if not share:
            return
        times = cases.only(share).times_read()
        series = Series.open(self.forecasts.data, self.forecasts.layout, times, exact_mask=False)
        hidden = None if progress and ranks.rank() == 0 else True
        with tqdm(desc="scoring", total=int(cases.due[share].sum()), unit="ensemble", disable=hidden) as bar:
            for group in cases.groups(share, self.forecasts.group_size):
                runs, times = cases.runs[group], cases.times[group]
                columns = np.flatnonzero(cases.due[group[0]]).tolist()
                initial = [torch.from_numpy(series.at(run, time)) for run, time in zip(runs, times, strict=True)]
                stream = self.forecasts.stream(runs, times, cases.leads[columns])
                for column, ensembles in zip(columns, stream, strict=True):
                    for start, before, members in zip(group, initial, ensembles, strict=True):
                        truth = torch.from_numpy(series.at(cases.runs[start], cases.times[start] + cases.leads[column]))
                        self._add_ensemble(tally, start, column, members, before.to(members), truth.to(members))
                    bar.update(len(group))

    def _add_ensemble(
        self, tally: Tally, start: int, column: int, members: Tensor, before: Tensor, truth: Tensor
    ) -> None:
        lead, weights = self.cases.leads[column], self.area.weights.to(members.device)
        block, mean = int(self.blocks[start, column]), members.mean(0)
        climate = self.climatology(self.cases.times[start] + lead) if self.climatology.description else None

        terms = [metrics.ensemble_terms(each, truth, weights) for each in (members, before[None])]
        if climate:
            usual = climate.mean.to(truth)
            terms.append(metrics.gaussian_terms(usual, climate.std.to(truth), truth, weights))
            anomalies = [metrics.anomaly_terms(each, truth, usual, weights) for each in (mean, before, usual)]
            tally.add(("anomalies", column, block), np.stack(anomalies) @ self.pooling.T)
        tally.add(("errors", column, block), metrics.with_roots(np.stack(terms) @ self.pooling.T))
        if self.events:
            self._add_events(tally, column, block, members, before, truth, climate)

        tally.add(("ranks", column), self.pooling @ metrics.rank_shares(members, truth, weights).T)
        of_truth, of_mean, *of_members = self.area.spectrum(torch.cat([truth[None], mean[None], members]))
        tally.add(("spectrum", column), self.pooling @ np.stack([of_truth, np.mean(of_members, 0), of_mean]))
        if start == self.example.start:
            self.example.add(tally, lead, members, before, truth)

    def _add_events(
        self,
        tally: Tally,
        column: int,
        block: int,
        members: Tensor,
        before: Tensor,
        truth: Tensor,
        climate: Climate | None,
    ) -> None:
        weights = self.area.weights[self.events.channels].to(members.device)
        chances, happened = self.events.chances(members), self.events.happen(truth)
        terms = [
            metrics.brier_terms(chances, happened, weights, len(members)),
            metrics.brier_terms(self.events.chances(before[None]), happened, weights),
        ]
        if climate:
            terms.append(metrics.brier_terms(climate.chances.to(chances), happened, weights))
        tally.add(("events", column, block), np.stack(terms))
        tally.add(("reliability", column), reliability_terms(chances, happened, weights, len(members)))

    def variables(self, tally: Tally) -> dict[str, Any]:
        cases, has_climate = self.cases, bool(self.climatology.description)
        result = {
            **self._scores(tally, "errors", metrics.in_both_conventions, "channel"),
            "forecast": ["model", "persistence", "climatology"] if has_climate else ["model", "persistence"],
            LEAD: cases.leads.astype("m8[ns]"),
            "starts": (LEAD, cases.due.sum(0)),
            "blocks": (LEAD, [len(self._blocks_at(column)) for column in range(len(cases.leads))]),
            "time": self.forecasts.layout.calendar.dates(np.unique(cases.times)),
            "rank_histogram": (("channel", LEAD, "rank"), self._along_leads(tally, "ranks")),
            "source": ["truth", "members", "ensemble mean"],
            "spectrum": (("source", "channel", LEAD, "wavenumber"), self._along_leads(tally, "spectrum")),
        }
        if has_climate:
            result |= self._scores(tally, "anomalies", metrics.anomaly_correlation, "channel")
        if self.events:
            result |= self._scores(tally, "events", metrics.brier_scores, "event")
            result |= self.events.variables(self._along_leads(tally, "reliability"))
        return result

    def _scores(self, tally: Tally, name: str, finalise: Callable[[np.ndarray], Scores], dim: str) -> dict[str, Any]:
        """The scores that `finalise` makes of the sums under `name`, with their intervals."""
        by_lead = []
        for column in range(len(self.cases.leads)):
            keys = [(name, column, block) for block in self._blocks_at(column)]
            sums, counts = np.stack([tally.sums[key] for key in keys]), np.array([tally.counts[key] for key in keys])
            by_lead.append(with_intervals(sums, counts, finalise))
        dims = "forecast", dim, LEAD
        return {score: (dims, np.stack([scores[score] for scores in by_lead], -1)) for score in by_lead[0]}

    def _blocks_at(self, column: int) -> list[int]:
        return np.unique(self.blocks[self.cases.due[:, column], column]).tolist()

    def _along_leads(self, tally: Tally, name: str) -> np.ndarray:
        return np.stack([tally.mean((name, column)) for column in range(len(self.cases.leads))], -2)
