"""Electricity Maps, version 4. Version 3's replies have the same shape."""

import re
from typing import Any

from ecosched.data.regions import Region, all_regions
from ecosched.data.services.client import Limit, ServiceError
from ecosched.data.services.service import Service, intensity, moment, pieces, spelled
from ecosched.data.slots import Origin, Slot
from ecosched.formats.units import DAY_S, HOUR_S

_LIMIT = Limit("all", 50, HOUR_S)  # the free plan's
_SLOT_S = {"hourly": HOUR_S, "15_minutes": 900, "5_minutes": 300}
_HISTORY_S = 23 * HOUR_S  # what /history is sure to hold
_LONGEST_RANGE_S = 10 * DAY_S


class _Sandbox(ServiceError):
    pass


def parse(body: Any, zone: str) -> list[Slot]:
    lists = [body[key] for key in ("forecast", "history", "data") if key in body]
    points = (lists[0] or []) if lists else [body]
    marks = (f"{p.get('estimationMethod')} {p.get('_disclaimer')}" for p in (body, *points))
    if any(re.search("SANDBOX.MODE", mark) for mark in marks):
        raise _Sandbox("sent made-up figures, as it does for a sandbox key", 403)
    # Asked for a zone that it does not know, it may answer for the caller's address.
    if points and body["zone"] != zone:
        raise ServiceError(f"answered for another zone than {zone}", 404)
    slot_s, slots = _SLOT_S[body.get("temporalGranularity", "hourly")], []
    for point in points:
        if point.get("emissionFactorType", "lifecycle") != "lifecycle":
            raise ServiceError("sent figures that are not life-cycle", 200)
        past = Origin.ESTIMATED if point.get("isEstimated") else Origin.OBSERVED
        if (value := intensity(point["carbonIntensity"])) is not None:
            start = moment(point["datetime"])
            origin = Origin.FORECAST if "forecast" in body else past
            slots.append(Slot(start, start + slot_s, value, origin))
    return slots


class ElectricityMaps(Service):
    name = "electricitymaps"
    title = "Electricity Maps"
    basis = "lifecycle"
    default_url = "https://api.electricitymaps.com/v4"
    credentials = ("electricitymaps_key",)
    revised_within_s = 12 * HOUR_S

    @staticmethod
    def area_of(region: Region) -> str | None:
        if region.kind in ("postcode", "neso-region"):
            return None
        return region.zone if all_regions()[region.zone].publisher == "Electricity Maps" else None

    def _harvest(self, path: str, **query: str) -> Any:
        key = self.access.setting("electricitymaps_key").strip()
        query |= {"zone": self.area, "disableCallerLookup": "true"}
        body = self.client.get(f"/carbon-intensity/{path}", _LIMIT, query, {"auth-token": key})
        try:
            self.harvest.add(self.area, parse(body, self.area))
        except _Sandbox:
            self.harvest.slots.clear()
            raise
        return body

    def _if_in_plan(self, path: str, **query: str) -> Any:
        """Plans differ, and a good key gets 401 for what its plan lacks."""
        try:
            return self._harvest(path, **query)
        except ServiceError as error:
            if isinstance(error, _Sandbox) or not error.refused:
                raise
            return None

    def fetch_recent(self, since: float) -> None:
        # History first: a sandbox key shows there, and perhaps not in a forecast.
        self._harvest("history")
        body = self._if_in_plan("forecast", horizonHours="72") or self._if_in_plan("forecast")
        if not body:
            self.harvest.remarks.append("This Electricity Maps key gets no forecast.")
        elif body.get("updatedAt"):
            self.harvest.issued_at = moment(body["updatedAt"])
        if since < self.now - DAY_S:
            self._if_in_plan("past-range", start=spelled(since), end=spelled(self.now - _HISTORY_S))

    def fetch_history(self, start: float, end: float) -> None:
        recent = self.now - _HISTORY_S
        if end > recent:
            self._harvest("history")
        if start < recent:
            span = start // HOUR_S * HOUR_S, min(end, recent) + HOUR_S
            for first, last in pieces(*span, _LONGEST_RANGE_S):
                self._harvest("past-range", start=spelled(first), end=spelled(last))
