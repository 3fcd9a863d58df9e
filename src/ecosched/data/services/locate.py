"""The region of this machine's public IP address. Only called when the user asks for it."""

from pathlib import Path

from ecosched.data import regions
from ecosched.data.services.access import Access
from ecosched.data.services.client import Client, Limit, RequestLog, ServiceError
from ecosched.errors import EcoschedError, InputError
from ecosched.formats.units import MINUTE_S
from ecosched.system import atomic

BY_IP = "by-ip"
_DEFAULT_URL = "https://ipinfo.io"
_BUDGET_S = 3.0
_REMEDY = "Give the region yourself; `ecosched regions` lists them."


def locate(access: Access, folder: Path) -> regions.Region:
    if access.offline:
        raise InputError("The region cannot be looked up by IP address while offline.", _REMEDY)
    ledger = RequestLog(atomic.make_private_dir(folder) / "ip-lookup.limits")
    url = access.setting("ip_lookup_url") or _DEFAULT_URL
    try:
        body = Client(url, ledger, access.environment, [], _BUDGET_S).get(
            "/json", Limit("all", 30, MINUTE_S)
        )
    except ServiceError as error:
        raise EcoschedError(f"The IP look-up {error}.", _REMEDY) from None
    place = body if isinstance(body, dict) else {}
    country = regions.all_regions().get(str(place.get("country")))
    if not country:
        raise EcoschedError("The IP look-up named no country that has figures.", _REMEDY)
    for region in regions.named(str(place.get("region"))):
        finer = region.hourly or country.code in regions.COUNTRIES_OF_MANY_GRIDS
        if finer and region.code.startswith(f"{country.code}-") and region.zone == region.code:
            return region
    return country
