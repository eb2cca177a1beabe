"""However the device divides a batch, every key counts once. Lengths compile nothing, so many batches are cheap."""

import numpy as np
import pytest
from places import changed, on

FAMILIES = ("emulator-mma", "emulator-wgmma", "gpu-simt", "gpu-mma", "gpu-wgmma")


def spread(rng, count, mean):
    """As in a server: most are short, a few are long, and some places are empty."""
    return (rng.lognormal(0, 1.2, count) * mean / 2 * (rng.random(count) > 0.1)).astype(int).tolist()


@on(*FAMILIES)
@pytest.mark.parametrize(("count", "mean"), [(3, 900), (9, 1200), (70, 80)])
@pytest.mark.parametrize(
    ("q_len", "fields"),
    [(1, {}), (1, {"window": 1200, "sink_tokens": 5}), (3, {"q_heads": 30, "kv_heads": 1})],
    ids=["decode", "window", "several-tiles"],
)
def test_stripes(place, count, mean, q_len, fields):
    """The first batch is too short for them."""
    scale = place.target.device.units // 8
    fields = {name: value * scale if name == "window" else value for name, value in fields.items()}
    kv_lens = spread(np.random.default_rng(count), count, mean * scale)
    place.with_knobs(partition_keys=64).check_workload(changed("decode", [(q_len, x) for x in kv_lens], **fields))


@on(*FAMILIES)
@pytest.mark.parametrize("partition_keys", [64, 4096], ids=["split", "whole"])
def test_heavy_tiles_among_light_ones(place, partition_keys):
    rng, scale = np.random.default_rng(0), place.target.device.units // 8
    lengths = [(1, x) for x in spread(rng, 36 * scale, 30)] + [(40, 600), (33, 2100), (0, 9), (70, 70), (35, 520)]
    mixed = changed("prefill", [lengths[index] for index in rng.permutation(len(lengths))])
    place.with_knobs(partition_keys=partition_keys).check_workload(mixed)


@on("emulator-wgmma", "gpu-wgmma")
@pytest.mark.parametrize("knobs", [{}, {"unit_blocks": 2, "stages": 2}], ids=["alone", "in pairs"])
@pytest.mark.parametrize("share", [0.5, 0.8, 1.2])
def test_a_mixed_batch_whose_tiles_about_fill_a_wave(place, share, knobs):
    tiles = round(share * place.target.device.units * knobs.get("unit_blocks", 1))
    lengths = [(1, 4100), (2 * (tiles - 2), 700), (1, 1500)]
    workload = changed("prefill", lengths, q_heads=32, kv_heads=1, head_dim=32, layout="ragged")
    place.with_knobs(row_groups=1, ping_pong=0, keys=64, partition_keys=128, **knobs).check_workload(workload)


@on("emulator-wgmma", "gpu-wgmma")
@pytest.mark.parametrize(("waves", "cluster"), [(0.6, 1), (0.7, 1), (0.7, 2), (1.1, 2), (2.0, 1), (2.3, 1)])
def test_only_the_last_wave_is_split(place, waves, cluster):
    tiles = round(waves * place.target.device.units / cluster + 0.3)
    workload = changed("prefill", [(2 * cluster * tiles, 3100)], q_heads=32, kv_heads=1, head_dim=32, layout="ragged")
    knobs = {"row_groups": 1, "ping_pong": 0, "keys": 64, "partitions": 3, "partition_keys": 128}
    place.with_knobs(cluster=cluster, **knobs).check_workload(workload)


@on("emulator-wgmma", "gpu-wgmma")
@pytest.mark.parametrize(("cluster", "packed"), [(1, 0), (2, 1)])
def test_heads_in_groups(place, cluster, packed):
    """So little is taken to fit the cache that the ten heads go in three groups."""
    workload = changed("prefill", [(70, 1300)] * 5, layout="ragged")
    place.with_knobs(order_megabytes=1, cluster=cluster, packed=packed).check_workload(workload)
