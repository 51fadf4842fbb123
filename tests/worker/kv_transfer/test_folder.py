import asyncio
import contextlib
import errno
import hashlib
import os
import threading
from collections import Counter

import pytest
import xxhash

from tercet.runtime.resources import memory_file
from tercet_worker.kv_transfer.costs import FetchCosts
from tercet_worker.kv_transfer.folder import BlockFolder
from tercet_worker.kv_transfer.folder_tier import FolderTier
from tercet_worker.kv_transfer.host_memory import HostMemory, TransferFailed
from tercet_worker.kv_transfer.window import Window
from tests.support.processes import eventually

FORMAT, OTHER_FORMAT, SIZE = "a" * 32, "b" * 32, 4080


def name(number, group=0):
    return group, hashlib.sha256(b"%d" % number).digest()


def block(number):
    return memoryview(bytearray([number % 251]) * SIZE)


def used_bytes(root):
    return sum(path.stat().st_size for path in root.glob("v1-*/*/*"))


@pytest.fixture
def memory():
    with open(memory_file("blocks"), "r+b") as file:
        yield HostMemory(file.fileno(), [SIZE, 10 * SIZE], 30 * SIZE, 20 * SIZE)


def test_version_1_is_as_the_manual_has_it(tmp_path):
    digest, data = name(7)[1], bytearray(SIZE)
    path = tmp_path / f"v1-{FORMAT}" / digest.hex()[:2] / f"{digest.hex()}.2"
    path.parent.mkdir(parents=True)
    path.write_bytes(bytes(block(7)) + xxhash.xxh3_128_digest(f"{FORMAT} 2 ".encode() + digest + block(7)))
    assert BlockFolder(tmp_path, FORMAT, 1 << 20).read((2, digest), memoryview(data))
    assert data == block(7)


def test_a_block_of_other_weights_is_refused_even_under_this_ones_name(tmp_path):
    BlockFolder(tmp_path, OTHER_FORMAT, 1 << 20).write(name(1), block(1))
    own = BlockFolder(tmp_path, FORMAT, 1 << 20)
    assert not own.read(name(1), block(0))
    assert (tmp_path / f"v1-{OTHER_FORMAT}").stat().st_mode & 0o077 == 0
    (tmp_path / f"v1-{OTHER_FORMAT}").rename(tmp_path / f"v1-{FORMAT}")
    with pytest.raises(OSError, match="checksum"):
        own.read(name(1), block(0))
    assert not own.has(name(1))


def test_workers_share_one_limit_and_remove_only_blocks_least_recently_used_first(tmp_path):
    limit, others = 64 * 4096, [tmp_path / "notes.txt", tmp_path / f"v1-{FORMAT}" / "00" / "notes.txt"]
    others[1].parent.mkdir(parents=True)
    for path in others:
        path.touch()
        os.utime(path, (0, 0))
    folders = [BlockFolder(tmp_path, digest, limit) for digest in (FORMAT, FORMAT, OTHER_FORMAT)]
    for number in range(300):
        (folder := folders[number % 3]).write(name(number), block(number))
        os.utime(folder._path(name(number)), (number, number))
        assert folders[0].touch(name(0))
        assert used_bytes(tmp_path) <= limit * (1 + 2 / 16)
    assert [number for number in range(1, 220) if folders[number % 3].has(name(number))] == []
    assert all(folders[number % 3].has(name(number)) for number in range(245, 300))
    assert all(path.exists() for path in others)


async def test_a_full_disk_leaves_no_part_of_a_block_and_makes_room(tmp_path, memory, monkeypatch, caplog):
    folder, errors = BlockFolder(tmp_path, FORMAT, 1 << 30), Counter()
    for number in range(32):
        folder.write(name(number), block(number))
    tier, real = FolderTier(folder, memory, errors), open
    monkeypatch.setattr("builtins.open", lambda path, mode: (real(path, mode).close(), real("/dev/full", "wb"))[1])
    with memory.holding() as held:
        written = await tier.write([(name(99), memory.take(0, held))])
    monkeypatch.undo()
    assert (written, errors, tier.takes_writes) == (0, {"folder": 1}, False)
    assert os.strerror(errno.ENOSPC) in caplog.text
    assert (used_bytes(tmp_path), len(list(tmp_path.glob("*/*/*")))) == (30 * 4096, 30)


async def test_a_disk_that_hangs_is_passed_over_and_keeps_its_slots(tmp_path, memory, monkeypatch):
    monkeypatch.setattr("tercet_worker.kv_transfer.folder_tier._BATCH_S", 0.05)
    monkeypatch.setattr("tercet_worker.kv_transfer.folder_tier._RETRY_S", 0)
    folder = BlockFolder(tmp_path, FORMAT, 1 << 30)
    folder.write(name(1), block(1))
    os.unlink(path := folder._path(name(1)))
    os.mkfifo(path)  # opening it waits for a writer
    tier = FolderTier(folder, memory, Counter())
    with memory.holding() as held:
        assert await tier.read([name(1)], [memory.take(0, held)]) == 0
    assert (memory.num_held, await tier.look_up(lambda _: 1)) == (1, None)
    os.close(os.open(path, os.O_WRONLY))
    await asyncio.to_thread(eventually, lambda: not memory.num_held)
    assert await tier.look_up(lambda _: 1) == 1

    monkeypatch.setattr(folder, "write", lambda *_: answers.wait())
    with memory.holding() as held, contextlib.ExitStack() as stack:
        stack.callback((answers := threading.Event()).set)
        assert (await tier.write([(name(2), memory.take(0, held))]), tier.takes_writes) == (0, False)
        assert await tier.look_up(lambda _: 1) == 1


async def test_a_window_gives_parts_that_do_not_overlap_in_the_order_asked():
    window, held, order = Window(10), set(), []

    async def use(number, size):
        async with window.part(size) as start:
            own = range(start, start + size)
            assert held.isdisjoint(own)
            held.update(own)
            order.append((number, len(held)))
            await asyncio.sleep(0.001 * (number % 3))
            held.difference_update(own)

    await asyncio.gather(*(use(number, size) for number, size in enumerate([2, 2, 2, 2, 2, 10, 1, 7, 4, 3])))
    assert [number for number, _ in order] == list(range(10))
    assert order[4] == (4, 10)


def test_groups_share_the_memory_tier_and_a_held_block_is_never_given_out(memory):
    with memory.holding() as reading:
        for number in range(200):
            with memory.holding() as held:
                group = number // 50 % 2
                (slot := memory.take(group, held)).data[:SIZE] = block(number)
                memory.keep(name(number, group), slot)
            if number == 0:
                memory.find(name(0), reading)
            assert memory.kept_bytes <= 30 * SIZE
        assert reading[0].data == block(0)
    assert [(one, bytes(slot.data[:SIZE])) for one, slot in memory.kept.items()] == [
        (name(number, 1), bytes(block(number))) for number in (197, 198, 199)
    ]
    with memory.holding() as held, pytest.raises(TransferFailed):
        [memory.take(1, held) for _ in range(4)]
    assert memory.num_held == 3


def test_a_prefix_is_fetched_only_while_that_has_been_quicker(monkeypatch):
    costs = FetchCosts()
    assert costs.favours_fetching(10**9, 1)
    costs.observe_step(512, 0.5)
    costs.observe_step(1, 5)  # a decode step says nothing of prefill
    costs.observe_fetch(10**8, 1)
    assert (costs.favours_fetching(10**8, 1100), costs.favours_fetching(10**8, 1000)) == (True, False)
    monkeypatch.setattr("tercet_worker.kv_transfer.costs._RETRY_S", 0)
    assert costs.favours_fetching(10**8, 1000)
