"""Capacities that change each second: windows of recordings, chosen by their roughness."""

import csv
import random
from itertools import pairwise
from math import exp, sqrt
from pathlib import Path
from statistics import fmean

LINKS = 3


def roughness(mbps: list[float]) -> float:
    """The mean change from one second to the next, as a share of the mean."""
    return fmean(abs(after - before) for before, after in pairwise(mbps)) / fmean(mbps)


def recorded(folder: Path) -> list[list[float]]:
    """The column `capacity_mbps` of each CSV file in or under a folder."""
    recordings = []
    for file in sorted(folder.rglob("*.csv")):
        rows = csv.DictReader(file.read_text().splitlines())
        if "capacity_mbps" in (rows.fieldnames or ()):
            recordings.append([float(row["capacity_mbps"]) for row in rows])
    return recordings


def invented(seconds: int = 600) -> list[list[float]]:
    """Walks that are drawn back to their means: three gentle ones, and three wild ones."""
    rng, recordings = random.Random(0), []
    for step in (0.08, 0.35):
        for mean_mbps in (6, 12, 20):
            level, mbps = rng.gauss(0, step / sqrt(1 - 0.8**2)), []
            for _ in range(seconds):
                level = 0.8 * level + rng.gauss(0, step)
                mbps.append(mean_mbps * exp(level))
            recordings.append(mbps)
    return recordings


def windows(recordings: list[list[float]], seconds: int, *, is_rough: bool) -> list[list[float]]:
    """Each recording is cut into windows, and offers its roughest, or its steadiest.

    The three roughest, or steadiest, of those are taken. A window that averages under 1 Mbit/s is
    an outage, and is passed over.
    """
    offers = []
    for mbps in recordings:
        cut = [mbps[at : at + seconds] for at in range(0, len(mbps) - seconds + 1, seconds)]
        usable = [window for window in cut if fmean(window) >= 1]
        offers += sorted(usable, key=roughness, reverse=is_rough)[:1]
    if len(offers) < LINKS:
        raise ValueError(f"{LINKS} recordings of capacity_mbps, {seconds} s long, are needed")
    return sorted(offers, key=roughness, reverse=is_rough)[:LINKS]
