"""One real HTTP server on loopback that plays every grid service, quirks included.

Each forecasts `forecast(t)` and later observes `observed(t)`, in its own unit and time format.
"""

import base64
import json
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from zoneinfo import ZoneInfo

KEY, USER, PASSWORD, TOKEN = "em-key-31337", "ada", "pass-word-99", "token-4242"
NAMES = ("neso", "electricitymaps", "watttime", "energinet", "energy_charts", "ip_lookup")
NAMES += ("eia", "open_meteo")
HOUR = 3600


def forecast(at):
    return round(200 + 80 * math.sin(at // HOUR * 2 * math.pi / 24))


def observed(at):
    return forecast(at) + 100


def wind_ms(at):
    """It comes and goes over days, in no daily rhythm."""
    return 6 + 3 * math.sin(at / HOUR / 9.7) + 2 * math.sin(at / HOUR / 23.3)


def mix_mw(at):
    """In the hour that starts then. Gas makes up what the wind does not."""
    wind_mw = round(2000 * wind_ms(at + HOUR / 2))
    return {"WND": wind_mw, "NG": 30_000 - wind_mw, "NUC": 5000, "BAT": -400}


def _text(at, pattern):
    return datetime.fromtimestamp(at, UTC).strftime(pattern)


def _at(text, zone=UTC):
    stamp = datetime.fromisoformat(text)
    return (stamp if stamp.tzinfo else stamp.replace(tzinfo=zone)).timestamp()


def _starts(first, last, step):
    """From `first` to `last`, both included."""
    return range(math.ceil(first / step) * step, int(last) + 1, step)


@dataclass
class Reply:
    status: int = 200
    body: object = None  # bytes go as they are
    headers: dict = field(default_factory=dict)
    manner: str = ""  # hang, drip or drop


@dataclass
class Request:
    service: str
    path: str
    query: dict
    headers: dict
    at: float


class StandIns:
    def __init__(self):
        self.now = None  # the services' clock, where a test sets it
        self.published_until = None  # of observations; by default, now
        self.wind_ms = wind_ms  # as Open-Meteo has it
        self.requests = []
        self.once = defaultdict(list)  # replies that come first, by service
        self.always = {}  # by service, or by (service, part of the path)
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_ins = self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def environment(self, *keyed):
        """Online, with every address on loopback, and with keys for the services named."""
        base = f"http://127.0.0.1:{self._server.server_port}"
        found = {f"ECOSCHED_{name.upper()}_URL": f"{base}/{name}" for name in NAMES}
        if "electricitymaps" in keyed:
            found["ECOSCHED_ELECTRICITYMAPS_KEY"] = KEY
        if "watttime" in keyed:
            found |= {"WATTTIME_USER": USER, "ECOSCHED_WATTTIME_PASSWORD": PASSWORD}
        return found | {"ECOSCHED_OFFLINE": "0"}

    def answer(self, request):
        self.requests.append(request)
        if self.once[request.service]:
            return self.once[request.service].pop(0)
        for key, reply in self.always.items():
            service, part = (key, "") if isinstance(key, str) else key
            if service == request.service and part in request.path:
                return reply
        now = self.now or time.time()
        reply = getattr(self, f"_{request.service}")(request, now, self.published_until or now)
        return reply if isinstance(reply, Reply) else Reply(body=reply)

    def _neso(self, request, now, published):
        regional = request.path.startswith("/regional")
        first, until = request.path.split("/intensity/")[1].split("/")[:2]
        start = _at(first)
        end = start + 48 * HOUR if until == "fw48h" else _at(until)
        if not 0 <= end - start <= 14 * 24 * HOUR:
            return Reply(400, {"error": {"code": "400 Bad Request", "message": "Bad range."}})
        end = min(end, _at(f"{int(first[:4]) + 1}-01-01") - 1, now + 51 * HOUR)
        rows = []
        for to in _starts(start, end, 1800):
            at, known = to - 1800, to <= published
            figures = {"forecast": (observed if regional and known else forecast)(at)}
            if not regional:
                figures["actual"] = observed(at) if known else None
            stamps = (_text(t, "%Y-%m-%dT%H:%MZ") for t in (at, to))
            rows.append({**dict(zip(("from", "to"), stamps, strict=True)), "intensity": figures})
        return {"data": {"regionid": 13, "data": rows} if regional else rows}

    def _electricitymaps(self, request, now, published):
        if request.headers.get("auth-token") != KEY:
            return Reply(401, {"error": "Invalid auth-token", "message": "It is invalid."})
        query, kind, hour = request.query, request.path.rpartition("/")[2], now // HOUR * HOUR
        if kind == "forecast":
            starts = _starts(hour, hour + int(query.get("horizonHours", 24)) * HOUR, HOUR)
        elif kind == "history":
            starts = _starts(hour - 23 * HOUR, min(hour, published), HOUR)
        elif _at(query["end"]) - _at(query["start"]) > 240 * HOUR:
            return Reply(400, {"status": "error", "message": "At most 10 days."})
        else:
            starts = _starts(_at(query["start"]), _at(query["end"]) - 1, HOUR)
        points = [
            {
                "datetime": _text(at, "%Y-%m-%dT%H:%M:%S.000Z"),
                "carbonIntensity": (forecast if kind == "forecast" else observed)(at),
                "isEstimated": at >= hour,
            }
            for at in starts
        ]
        return {"zone": query["zone"], "data" if kind == "past-range" else kind: points}

    def _watttime(self, request, now, published):
        query, given = request.query, request.headers.get("Authorization")
        if request.path == "/login":
            wanted = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
            return {"token": TOKEN} if given == wanted else Reply(403, b"<html>Forbidden</html>")
        if given != f"Bearer {TOKEN}":
            return Reply(401, {"error": "EXPIRED", "message": "Log in again."})
        if request.path == "/v3/forecast":
            value, starts = forecast, _starts(now - 299, now + 72 * HOUR - 300, 300)
        elif _at(query["end"]) - _at(query["start"]) > 32 * 24 * HOUR:
            return Reply(400, {"error": "INVALID_QUERY_PARAMS", "msg": "At most 32 days."})
        else:
            last = min(_at(query["end"]), published - 300)
            value, starts = observed, _starts(_at(query["start"]), last, 300)
        points = [
            {"point_time": _text(at, "%Y-%m-%dT%H:%M:%S+00:00"), "value": value(at) / 0.45359237}
            for at in starts
        ]
        meta = {"units": "lbs_co2_per_mwh", "data_point_period_seconds": 300, "warnings": []}
        return {"data": points, "meta": meta | {k: query[k] for k in ("region", "signal_type")}}

    def _energinet(self, request, now, published):
        if request.path.endswith("Prog"):
            value, starts = forecast, _starts(now - HOUR, now + 9 * HOUR, 300)
        else:
            danish = ZoneInfo("Europe/Copenhagen")
            first, last = (_at(request.query[key], danish) for key in ("start", "end"))
            value, starts = observed, _starts(first, min(last - 1, published - 300), 300)
        records = [
            {"Minutes5UTC": _text(at, "%Y-%m-%dT%H:%M:%S"), "PriceArea": area}
            | {"CO2Emission": value(at) * share}
            for at in reversed(starts)
            for area, share in (("DK1", 1.0), ("DK2", 0.5))
        ]
        return {"total": len(records), "records": records}

    def _energy_charts(self, request, now, published):
        starts = list(_starts(int(request.query["start"]), int(request.query["end"]), 900))
        return {
            "unix_seconds": starts,
            "co2eq": [observed(at) if at + 900 <= published else None for at in starts],
            "co2eq_forecast": [
                forecast(at) if published < at + 900 <= now + 20 * HOUR else None for at in starts
            ],
            "deprecated": False,
        }

    def _eia(self, request, now, published):
        query = request.query
        first, last = (
            datetime.strptime(query[key] + "Z", "%m%d%Y %H:%M:%S%z").timestamp()
            for key in ("start", "end")
        )
        ends = _starts(first, min(last, self.published_until or now - 24 * HOUR), HOUR)
        dates = [_text(at, "%m/%d/%Y %H:%M:%S") for at in ends]
        data = [
            {"RESPONDENT_ID": query["respondent[0]"], "TIME_ZONE": query["timezone"]}
            | {"FUEL_TYPE_ID": fuel}
            | {"VALUES": {"DATES": dates, "DATA": [mix_mw(at - HOUR)[fuel] for at in ends]}}
            for fuel in mix_mw(0)
        ]
        return [{"data": data}]

    def _open_meteo(self, request, now, published):
        query, today = request.query, now // (24 * HOUR) * 24 * HOUR
        before, after = (24 * HOUR * int(query[key]) for key in ("past_days", "forecast_days"))
        times = list(_starts(today - before, today + after - 1, HOUR))
        values = {
            "wind_speed_10m": ("m/s", [round(self.wind_ms(at), 2) for at in times]),
            "temperature_2m": ("°C", [15.0] * len(times)),
            "shortwave_radiation": ("W/m²", [0.0] * len(times)),
        }
        asked = query["hourly"].split(",")
        place = {
            "utc_offset_seconds": 0,
            "hourly_units": {name: values[name][0] for name in asked},
            "hourly": {"time": times} | {name: values[name][1] for name in asked},
        }
        return [place for _ in query["latitude"].split(",")]

    def _ip_lookup(self, request, now, published):
        return {"country": "CA", "region": "Ontario"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        stand_ins, url = self.server.stand_ins, urlsplit(self.path)
        _, service, path = url.path.split("/", 2)
        query = dict(parse_qsl(url.query))
        reply = stand_ins.answer(Request(service, f"/{path}", query, self.headers, time.time()))
        if reply.manner == "hang":
            stand_ins.closing.wait(60)
        if reply.manner in ("hang", "drop"):
            return
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        try:
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            while reply.manner == "drip" and not stand_ins.closing.wait(0.05):
                self.wfile.write(b" ")
            self.wfile.write(body)
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass
