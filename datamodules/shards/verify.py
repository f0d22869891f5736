"""Checks every byte of a shard folder that training could read, and mends what the tars can restore."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from datamodules.conventions import Conventions
from datamodules.errors import InputError
from datamodules.executor import Executor
from datamodules.folder import Folder
from datamodules.shards.build import finish
from datamodules.shards.index import IndexBuilder, Receipt
from datamodules.shards.layout import CATALOGUE, SHARDS, receipt_name, rows_name, tar_name
from datamodules.shards.reader import Shards, conventions_of, finished_shards, index_sample, read_samples
from datamodules.storage import Location, locate, outlast_outages, write_bytes
from datamodules.text import progress


@dataclass(frozen=True, order=True)
class Finding:
    file: str
    problem: str
    shard: str | None = None
    """Set if the tar itself is damaged, so that the shard must be written again from its source."""


def verify(location: Location, *, repair: bool = False, executor: Executor | None = None) -> list[Finding]:
    """With `repair`, rebuilds damaged indexes, and marks damaged shards so that their command writes them again."""
    folder = SHARDS.open(location, unfinished=repair)
    if not repair:
        return _check(folder, executor or Executor(), repair=False)
    with SHARDS.claim(location, folder.manifest.settings) as folder:
        findings = _check(folder, executor or Executor(), repair=True)
        if lost := [finding.shard for finding in findings if finding.shard]:
            # In this order: an unfinished folder that still had these receipts would be completed with the damage.
            for shard in lost:
                (folder.path / receipt_name(shard)).unlink(missing_ok=True)
            folder.update(complete=False)
        elif findings and folder.manifest.complete:
            shards = Shards(folder)
            finish(
                folder, shards.names, shards.conventions, dropped=shards.contents.dropped
            )  # Not in a rebuilt receipt.
        return findings


def _check(folder: Folder, executor: Executor, *, repair: bool) -> list[Finding]:
    findings = []
    digests: Mapping[str, str | None] = dict.fromkeys(finished_shards(folder.path))
    if folder.manifest.complete:
        shards = Shards(folder)
        digests = shards.contents.digests
        try:
            _ = shards.catalogue
        except InputError:
            findings.append(Finding(CATALOGUE, "missing or damaged"))
    check = functools.partial(_check_shard, str(folder.path), conventions_of(folder), repair)
    results = progress(executor.map(check, list(digests.items())), "Verifying", len(digests), unit="shard")
    return sorted(findings + [finding for result in results for finding in result])


@outlast_outages
def _check_shard(location: str, conventions: Conventions, repair: bool, work: tuple[str, str | None]) -> list[Finding]:
    (shard, digest), folder = work, locate(location)

    def read(name: str) -> bytes:
        try:
            return (folder / name).read_bytes()
        except FileNotFoundError:
            return b"missing"

    try:
        stored = Receipt.parse(read(receipt_name(shard)), shard)
    except InputError:
        stored = None
    index, tar = IndexBuilder(conventions), folder / tar_name(shard)
    digest = digest or (stored.digest if stored else None)
    try:
        for sample in read_samples(tar) if digest != index.receipt({}).digest else ():
            index_sample(index, sample, tar)
    except InputError:
        return [Finding(tar.name, "missing, cut short or unreadable", shard)]
    rebuilt = index.receipt(stored.dropped if stored else {})
    if rebuilt.digest != digest:
        return [Finding(tar.name, "its contents differ from what was written", shard)]

    expected = {rows_name(shard): bytes(index.rows), receipt_name(shard): rebuilt.model_dump_json().encode()}
    wrong = [name for name, data in expected.items() if read(name) != data]
    for name in wrong if repair else ():
        write_bytes(folder / name, expected[name])
    return [Finding(name, "missing or damaged") for name in wrong]
