"""Two CPU processes under torchrun."""

import json
import socket

import pytest
import torch

from tests.workflows.ranks import one_step
from tests.workflows.support import (
    assert_same_run,
    bundle_command,
    call,
    finish,
    python,
    read,
    started,
    write_dataset,
    write_task,
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*layout, port=None):
    address = ["--master_addr", "127.0.0.1", "--master_port", str(port or free_port())]
    return ["-m", "torch.distributed.run", *address, *(layout or ("--nproc_per_node", "2"))]


def with_overlay(config):
    return f"['configs/{config}.json','configs/multi_gpu_train.json']"


@pytest.fixture(scope="module", autouse=True)
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        yield


@pytest.fixture(scope="module")
def folder(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "options.json").write_text(json.dumps(options))
    write_task(folder / "lone.json", validation_fraction=0.1)
    result = python([*torchrun(), "-m", "tests.workflows.ranks", str(folder)])
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("batch_dice", [False, True])
def test_gradients_and_statistics_equal_one_processs_on_the_joined_batch(batch_dice, ranks):
    for rank in ranks:
        torch.testing.assert_close(rank["gradients"][batch_dice], one_step(batch_dice, slice(4)), rtol=1e-3, atol=1e-5)


def test_ranks_draw_different_samples_and_end_together_with_one_network(ranks):
    assert not torch.equal(ranks[0]["batch"], ranks[1]["batch"])
    assert ranks[0]["steps"] == ranks[1]["steps"]
    torch.testing.assert_close(ranks[0]["network"], ranks[1]["network"], rtol=0, atol=0)


def test_a_lone_validation_case_counts_once(ranks, folder):
    record = read(folder / "minutes/configs/run.json")
    assert len(record["split"]["val"]) == 1
    assert [rank["predict"] for rank in ranks] == [2, 0]  # in validation, and for the report
    assert record["progress"]["validation_dice"] is not None


def test_only_the_first_rank_writes(ranks, folder):
    assert ranks[0]["save_state"] > ranks[1]["save_state"] == 0
    assert len(list(folder.glob("minutes/logs/events.*"))) == 1


def test_a_signal_to_one_rank_stops_all_and_the_run_resumes_exactly(ranks, folder):
    assert all("Stopped by SIGTERM" in rank["stopped"] for rank in ranks)
    assert_same_run(folder / "resumed", folder / "whole")


def test_every_rank_hears_of_a_mistake(ranks):
    assert all("already holds a run" in rank["refused"] for rank in ranks)


def test_resuming_with_another_number_of_ranks_is_refused(refused, folder):
    assert "2 processes" in refused(folder / "whole", resume=True)


def test_two_nodes_train_as_two_processes_do(options, folder, tmp_path):
    port = free_port()
    job = bundle_command("training", config_file=with_overlay("train"), output_dir=tmp_path, **options)
    nodes = [[*torchrun("--nnodes", "2", "--node_rank", str(node), port=port), *job] for node in range(2)]
    with started(nodes[0]) as first, started(nodes[1]) as second:
        for result in map(finish, (first, second)):
            assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path, folder / "whole")


def test_evaluation_on_two_ranks_equals_that_on_one(trained, tmp_path):
    job = {
        "model": str(trained),
        "dataset_dir": str(write_dataset(tmp_path / "data", count=3, seed=1)),
        "device": "cpu",
    }
    call("evaluate", output_dir=str(tmp_path / "one"), **job)
    command = bundle_command(config_file=with_overlay("evaluate"), output_dir=tmp_path / "two", **job)
    result = python([*torchrun(), *command])
    assert result.returncode == 0, result.stderr
    for name in ("cases.csv", "metrics.json"):
        assert (tmp_path / "two" / name).read_text() == (tmp_path / "one" / name).read_text()


def test_two_ranks_fine_tune_a_bundle_in_one_round(folder):
    served = folder / "served"
    assert [path.name for path in served.glob("rounds/[1-9]")] == ["1"]
    assert read(served / "rounds/1/configs/run.json")["ranks"] == 2
    models = [(model / "models/model.pt").read_bytes() for model in (folder / "whole", served, served / "rounds/1")]
    assert models[0] != models[2]
    assert models[1] == models[2 if read(served / "rounds/1/logs/status.json")["served"] else 0]
