import numpy as np
import pytest

from hames.store.tables.thread_blocks import ThreadBlocks

VECTORS = np.random.default_rng(1).normal(size=(60, 384)).astype("<f4")
VECTORS[:, :2] = [0.0, -1e-39]  # zero, and a subnormal
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)


async def fill(rig, thread, vectors):
    blocks = ThreadBlocks(rig.store.database, rig.store.commits, "default", thread)
    await blocks.file(0, [({}, "")] * (len(vectors) + 1))  # the last has no vector
    await blocks.add_vectors({number: vector.tobytes() for number, vector in enumerate(vectors)})
    return blocks


async def assert_finds_the_nearest(blocks, vectors):
    similarities = vectors[:50] @ VECTORS[7]
    expected = {int(number): pytest.approx(similarities[number], abs=1e-5) for number in np.argsort(-similarities)[:5]}
    assert await blocks.nearest(VECTORS[7].tobytes(), 50, 5) == expected


async def test_search_by_meaning(rig):
    await fill(rig, "other", VECTORS[::-1])
    await assert_finds_the_nearest(await fill(rig, "chat", VECTORS), VECTORS)


@pytest.mark.heavy
@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_pgvector_gives_the_same_for_old_and_replaced_vectors(rig):
    read = rig.store.database.read
    if not await read("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("this PostgreSQL lacks pgvector; put conda-forge's postgresql and pgvector in HAMES_SERVICES_PATH")
    await fill(rig, "other", VECTORS[::-1])
    blocks = await fill(rig, "chat", VECTORS)
    await read("CREATE EXTENSION vector")
    await assert_finds_the_nearest(blocks, VECTORS)
    await assert_finds_the_nearest(await fill(rig, "chat", -VECTORS), -VECTORS)
    assert await read("SELECT COUNT(embedding) FROM thread_blocks") == [(120,)]
