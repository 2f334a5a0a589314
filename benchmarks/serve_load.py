"""Eight clients send mixed requests, a tenth of them bad, to a server that this starts on the loopback address.

python benchmarks/serve_load.py INDEX PHOTOS
"""

import argparse
import base64
import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

CLIENTS, DIFFERENT, PARTS = 8, 90, 5
THINGS = ("dog", "red bus", "man on the left", "plate of food", "two zebras", "penguin")
BAD: list[tuple[str, object]] = [
    *(("search", body) for body in ({"text": "a", "top_k": "0"}, {"text": "a" * 2000}, {"like": "photo.jpg"})),
    *(("search", {}), ("search", []), ("predict", {"task": "vqa"}), ("other", {})),
    *(("predict", {"task": task, "text": "what", "image": "bm8="}) for task in ("vqa", "referring", "none")),
]


def good_requests(photos: Path, rng: random.Random) -> list[tuple[str, object]]:
    files = sorted(photos.glob("*.jpg"))[:20]

    def draw() -> tuple[str, object]:
        photo, thing = base64.b64encode(rng.choice(files).read_bytes()).decode(), rng.choice(THINGS)
        return rng.choice(
            [
                ("search", {"text": thing, "top_k": rng.randint(1, 20), "min_match": rng.choice([0.0, 0.5])}),
                ("search", {"like": photo}),
                ("predict", {"task": "vqa", "image": photo, "text": f"Is there a {thing}?"}),
                ("predict", {"task": "referring", "image": photo, "text": thing}),
                ("predict", {"image": photo, "labels": list(THINGS)}),
            ]
        )

    return [draw() for _ in range(DIFFERENT)]


def main(index: Path, photos: Path, count: int) -> object:
    command = [sys.executable, "-m", "uniter_command", "serve", index, "--port", "0"]
    server, rng = psutil.Popen(command, stderr=subprocess.PIPE, text=True), random.Random(0)
    try:
        port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
        requests = good_requests(photos, rng) + BAD

        def ask(number: int) -> tuple[int, bytes]:
            connection, (route, body) = http.client.HTTPConnection("127.0.0.1", port), requests[number]
            connection.request("POST", f"/api/{route}", json.dumps(body))
            with connection.getresponse() as response:
                return response.status, response.read()

        alone, order = list(map(ask, range(len(requests)))), rng.choices(range(len(requests)), k=count)
        together: dict[int, tuple[int, bytes]] = {}
        memory, started = [server.memory_info().rss >> 20], time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            for part in range(PARTS):
                turns = range(part, count, PARTS)
                together |= zip(turns, clients.map(lambda turn: ask(order[turn]), turns), strict=True)
                memory.append(server.memory_info().rss >> 20)
        return {
            "statuses": Counter(status for status, _ in together.values()),
            "other answers than alone": sum(answer != alone[order[turn]] for turn, answer in together.items()),
            "requests a second": count / (time.perf_counter() - started),
            "MiB, before and after each fifth": memory,
        }
    finally:
        server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("index", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=2000)
    print(json.dumps(main(**vars(parser.parse_args())), indent=2))
