"""The sums behind the scores, rank histograms and spectra, gathered one start and lead at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.axes import LEAD
from ..data.series import Series
from ..storage import ranks
from .cases import Cases
from .channels import pooling
from .example import Example
from .forecasts import ModelForecasts, StoredForecasts
from .intervals import blocks_of, with_intervals
from .metrics import ensemble_terms, gaussian_terms, in_both_conventions, rank_shares, with_roots
from .spectra import power_spectrum, wavenumbers
from .tally import Tally


class Scoring:
    def __init__(self, source: ModelForecasts | StoredForecasts, cases: Cases, place: Sequence[float] | None):
        self.source, self.cases, self.grid = source, cases, source.layout.grid
        self.climatology, self.example = source.climatology(cases), Example(cases, self.grid, place)
        self.pooling, self.weights = pooling(source.layout), torch.from_numpy(self.grid.weights())
        self.blocks = np.full(cases.due.shape, -1, np.int8)
        for column, due in enumerate(cases.due.T):
            self.blocks[due, column] = blocks_of(cases.runs[due], cases.times[due], cases.leads[column])

    def add(self, tally: Tally, progress: bool) -> None:
        """Add this process's share of the starts."""
        cases, share = self.cases, ranks.share(len(self.cases))
        if not share:
            return
        series = Series.open(self.source.data, self.source.layout, cases.only(share).times_read())
        hidden = None if progress and ranks.rank() == 0 else True
        with tqdm(desc="scoring", total=int(cases.due[share].sum()), unit="ensemble", disable=hidden) as bar:
            for group in cases.groups(share, self.source.group_size):
                runs, times = cases.runs[group], cases.times[group]
                columns = np.flatnonzero(cases.due[group[0]]).tolist()
                initial = [torch.from_numpy(series.at(run, time)) for run, time in zip(runs, times, strict=True)]
                stream = self.source.stream(runs, times, cases.leads[columns])
                for column, ensembles in zip(columns, stream, strict=True):
                    for start, before, members in zip(group, initial, ensembles, strict=True):
                        truth = torch.from_numpy(series.at(cases.runs[start], cases.times[start] + cases.leads[column]))
                        self._add_ensemble(tally, start, column, members, before.to(members), truth.to(members))
                    bar.update(len(group))

    def _add_ensemble(
        self, tally: Tally, start: int, column: int, members: Tensor, before: Tensor, truth: Tensor
    ) -> None:
        lead, weights = self.cases.leads[column], self.weights.to(members.device)
        terms = [ensemble_terms(members, truth, weights), ensemble_terms(before[None], truth, weights)]
        if self.climatology.description:
            mean, std = self.climatology(self.cases.times[start] + lead)
            terms.append(gaussian_terms(mean.to(truth), std.to(truth), truth, weights))
        tally.add(("terms", column, int(self.blocks[start, column])), with_roots(np.stack(terms) @ self.pooling.T))
        tally.add(("ranks", column), self.pooling @ rank_shares(members, truth, weights).T)
        power = power_spectrum(torch.cat([truth[None], members.mean(0)[None], members]), self.grid)
        tally.add(("spectrum", column), self.pooling @ np.stack([power[0], power[2:].mean(0), power[1]]))
        if start == self.example.start:
            self.example.add(tally, lead, members, before, truth)

    def variables(self, tally: Tally) -> dict[str, Any]:
        columns = range(len(self.cases.leads))
        keys = [
            [("terms", column, int(block)) for block in np.unique(each[each >= 0])]
            for column, each in enumerate(self.blocks.T)
        ]
        by_lead = [
            with_intervals(
                np.stack([tally.sums[key] for key in blocks]),
                np.array([tally.counts[key] for key in blocks]),
                in_both_conventions,
            )
            for blocks in keys
        ]

        def along_leads(name: str) -> np.ndarray:
            return np.stack([tally.mean((name, column)) for column in columns], -2)

        dims = ("forecast", "channel", LEAD)
        return {
            **{name: (dims, np.stack([scores[name] for scores in by_lead], -1)) for name in by_lead[0]},
            "forecast": ["model", "persistence", *["climatology"] * bool(self.climatology.description)],
            LEAD: self.cases.leads,
            "starts": (LEAD, self.cases.due.sum(0)),
            "blocks": (LEAD, [len(blocks) for blocks in keys]),
            "time": np.unique(self.cases.times),
            "rank_histogram": (("channel", LEAD, "rank"), along_leads("ranks")),
            "source": ["truth", "members", "ensemble mean"],
            "wavenumber": wavenumbers(self.grid),
            "spectrum": (("source", "channel", LEAD, "wavenumber"), along_leads("spectrum")),
            **self.example.variables(tally),
        }
