import json
from urllib.parse import parse_qs, urlsplit

import pytest
import requests


class Served:
    """A real `ecosched serve`."""

    def __init__(self, user, *options):
        self.process = user.start("serve", "--json", *options)
        self.url = json.loads(self.process.stdout.readline())["url"]
        parts = urlsplit(self.url)
        self.origin, self.port = f"http://{parts.netloc}", parts.port
        [self.token] = parse_qs(parts.query)["token"]
        self.key = {"Authorization": f"Bearer {self.token}"}

    def get(self, path, **query):
        return requests.get(self.origin + path, query, headers=self.key, timeout=100)

    def order(self, **body):
        return requests.post(f"{self.origin}/control", json=body, headers=self.key, timeout=100)


@pytest.fixture
def serve(user):
    started = []

    def start(*options):
        started.append(Served(user, *options))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.communicate()
