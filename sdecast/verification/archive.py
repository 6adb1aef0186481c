"""One dataset of forecasts, however it arranges them, as states that are found by their start and lead."""

import numpy as np
import xarray as xr

from ..config.times import DAY, MONTH, SECOND, Calendar
from ..data.axes import check_dataset, dates_in, leads_in, start_and_valid
from ..data.conventions import undated, with_members, with_periods
from ..data.plane import with_grid_coordinates
from ..data.roles import NAMES, find

MONTH_SLACK = 3 * DAY  # by which the days in some months may differ from as many mean months

Key = tuple[int, int]  # a start and a lead on the calendar's line, in seconds


def key_of(time: np.datetime64, lead: np.timedelta64) -> Key:
    return int(time.astype("M8[s]").astype(np.int64)), int(lead // SECOND)


class Archive:
    """The forecasts in one dataset. `places` says where it holds each start and lead above zero."""

    def __init__(self, forecasts: xr.Dataset, calendar: Calendar):
        check_dataset(forecasts)
        forecasts = with_periods(with_members(with_grid_coordinates(_with_variables_apart(forecasts))))
        starts, leads = _starts_and_leads(forecasts, calendar)
        self.attrs, self._calendar, self._sizes = forecasts.attrs, calendar, dict(starts.sizes)

        pairs = list(zip(starts.values.ravel().tolist(), leads.values.ravel().tolist(), strict=True))
        self.places: dict[Key, int] = {pair: place for place, pair in enumerate(pairs) if pair[1] > 0}
        if len(self.places) < (leads.values > 0).sum():
            start, _ = next(pair for place, pair in enumerate(pairs) if self.places.get(pair, place) != place)
            raise ValueError(f"The forecasts repeat a lead from {calendar.show(np.datetime64(start, 's'))}.")
        varying = [name for name, field in forecasts.data_vars.items() if set(self._sizes) <= set(field.dims)]
        self._forecasts = undated(forecasts)[varying]

    def state(self, key: Key, run: int = 0) -> xr.Dataset:
        """The members of one forecast of one run, as data at its valid time."""
        place = np.unravel_index(self.places[key], tuple(self._sizes.values()))
        chosen = dict(zip(self._sizes, map(int, place), strict=True)) | {"trajectory": run}
        state = self._forecasts.isel(chosen, drop=True, missing_dims="ignore")
        return state.assign_coords(time=self._calendar.dates(np.array(sum(key), "M8[s]")))

    def labels(self, name: str) -> list[object] | None:
        """The names of the members or trajectories, if it has some."""
        forecasts = self._forecasts
        return np.atleast_1d(forecasts[name]).tolist() if name in (*forecasts.dims, *forecasts.coords) else None


def _with_variables_apart(forecasts: xr.Dataset) -> xr.Dataset:
    """earth2studio may hold all variables in one array, along a dimension of their names."""
    stacked = [name for name, field in forecasts.data_vars.items() if "variable" in field.dims]
    if len(stacked) != 1 or "variable" not in forecasts.coords:
        return forecasts
    fields = forecasts[stacked[0]].drop_attrs(deep=False).to_dataset("variable")
    return fields.assign_attrs(forecasts.attrs)


def _starts_and_leads(forecasts: xr.Dataset, calendar: Calendar) -> tuple[xr.Variable, xr.Variable]:
    """Both in seconds, along the same dimensions. Any two of start, lead and valid time give the third."""
    (start_name, valid_name), lead_name = start_and_valid(forecasts), find(forecasts, "lead")
    if [start_name, valid_name, lead_name].count(None) > 1:
        missing, names = (
            ("lead time", NAMES["lead"]) if lead_name is None else ("initial time", ("time", *NAMES["start"]))
        )
        raise ValueError(
            f"These are not forecasts: they have no {missing}, named one of {', '.join(names)}. "
            f"They have {', '.join(map(str, {**forecasts.sizes, **forecasts.coords}))}."
        )

    def seconds(name: object) -> xr.Variable:
        return xr.Variable(forecasts[name].dims, calendar.times(dates_in(forecasts[name])).astype(np.int64))

    if lead_name is None:
        leads = seconds(valid_name) - seconds(start_name)
    else:
        leads = xr.Variable(forecasts[lead_name].dims, _on_line(leads_in(forecasts[lead_name]), calendar))
    starts = seconds(valid_name) - leads if start_name is None else seconds(start_name)
    # A time that is stored to a fraction of a second may round the other way.
    if valid_name is not None and ((abs(starts + leads - seconds(valid_name)) > 1) & (leads > 0)).any():
        raise ValueError(f"{valid_name} is not {start_name!r} plus {lead_name!r}, so the initial time is unclear.")
    sizes = {**starts.sizes, **leads.sizes}
    return starts.set_dims(sizes), leads.set_dims(sizes)


def _on_line(leads: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Seconds. Monthly data verify only leads of whole months, so any other counts as 0, and is not scored."""
    if calendar.monthly:
        whole = np.rint(leads / MONTH).astype(np.int64) * MONTH
        leads = np.where(np.abs(leads - whole) <= MONTH_SLACK + whole // 60, whole, 0 * SECOND)
    return leads // SECOND
