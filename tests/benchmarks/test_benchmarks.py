"""The benchmarks' instruments. Nothing here asserts a time."""

import dataclasses
import functools
import json
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import chart
from benchmarks.arms import check_losses_agree
from benchmarks.cases import Case, Result
from benchmarks.launch import ROOT, RankFailed, launch
from benchmarks.memory import peak_bytes
from benchmarks.modelled import jobs, rank
from benchmarks.namespaces import Unavailable, two_hosts
from benchmarks.products import multiply_in_fp32
from benchmarks.report import as_record
from benchmarks.slow_link import hidden_share
from benchmarks.suites import SUITES
from benchmarks.training import measure_steps
from hyper_parallel.comm.shared.memory import ARENA
from tests import simdevice

MIB = 2**20
NO_DEVICE = simdevice.unavailable_reason()


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8)


def test_peak_memory_counts_what_building_keeps_but_not_what_it_drops():
    def build():
        mebibytes(50)
        return mebibytes(3)

    assert peak_bytes(build, lambda kept: mebibytes(4), "cpu") == 7 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
def test_peak_memory_counts_shared_memory():
    peak = peak_bytes(lambda: ARENA.zeros(3 * MIB, torch.uint8), lambda _: mebibytes(4), "cpu")
    assert peak == 7 * MIB


def test_peak_memory_follows_resized_storages_and_ignores_older_ones():
    older = []
    peak_bytes(lambda: older.append(mebibytes(20)), lambda _: None, "cpu")

    def use(kept):
        older.clear()
        kept.untyped_storage().resize_(0)
        mebibytes(9)
        kept.untyped_storage().resize_(8 * MIB)
        mebibytes(2)

    assert peak_bytes(lambda: mebibytes(8), use, "cpu") == 10 * MIB


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_an_arm_that_trains_differently_fails_the_run(wrong):
    def trainers(**losses):
        return {
            arm: SimpleNamespace(losses=torch.tensor([2, last])) for arm, last in losses.items()
        }

    case = Case(("ours", "fsdp2"), (2,))
    check_losses_agree(case, trainers(ours=1.0, fsdp2=1.00001))
    with pytest.raises(RuntimeError, match="differ at step 2"):
        check_losses_agree(case, trainers(ours=wrong, fsdp2=1.0))


def test_speedups_are_ratios_of_medians():
    result = Result("", {"ours": [1, 2, 90], "fsdp2": [3, 3, 4], "limit": [1, 1, 1]})
    assert result.speedups == {"fsdp2": 1.5, "limit": 0.5}


@pytest.mark.parametrize(("step", "hidden"), [(100, 1), (120, 0.75), (180, 0)])
def test_the_hidden_share_runs_from_full_overlap_to_none(step, hidden):
    assert hidden_share(step, compute=100, wire=80) == hidden


@pytest.mark.parametrize("bias", [False, True])
def test_products_in_fp32_give_a_bf16_layers_values_and_gradients(bias):
    torch.manual_seed(0)
    layer = torch.nn.Linear(5, 3, bias, dtype=torch.bfloat16)
    x = torch.randn(2, 4, 5, dtype=torch.bfloat16, requires_grad=True)

    def results():
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    native = results()
    multiply_in_fp32(layer)
    torch.testing.assert_close(results(), native)


def test_options_override_a_suite_and_keep_the_rest():
    (case,) = SUITES["no-reshard"].cases(2, ["llama"], None, ["ddp", "deepspeed"], rounds=3)
    assert case == Case(("ddp",), (2,), model="llama", rounds=3, reshard=False)


def test_the_chart_is_to_scale_and_labels_stay_text(tmp_path):
    result = Result("<a> & b", {"ours": [1.0], "fsdp2": [4.0]})
    run = {"machine": "<cpu>", "results": [as_record("step", Case((), (2,)), result)]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    chart.main([str(tmp_path / "run.json"), str(tmp_path / "run.svg")])
    svg = ElementTree.parse(tmp_path / "run.svg")
    _, ours, fsdp2 = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert ours == 4 * fsdp2
    assert {"<a> & b", "<cpu>", "4.00x (1 ms)"} <= {label.text for label in svg.findall("{*}text")}


def test_a_run_compares_every_arm_and_writes_json(tmp_path):
    options = ["--workloads=tiny", "--models=llama", "--rounds=2", f"--json={tmp_path}/run.json"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=ROOT, check=True, timeout=300
    )
    (result,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert set(result["speedups"]) == {"fsdp2", "ddp", "limit"}
    assert [len(samples) for samples in result["samples_ms"].values()] == [2] * 4
    assert 0 < result["peak_mib"]["limit"] < result["peak_mib"]["ddp"]


def model_one_block(name, arm):
    job = jobs.JOBS[name]
    job = job.but(shape=dataclasses.replace(job.shape, layers=1))
    case = Case((arm,), (job.ranks,), "sim", rounds=2, fake_peers=True)
    return launch(functools.partial(rank.measure, job, 80 * 10**9, None), case)


BLOCK, HEAD = 218_103_808, 525_336_576


@pytest.mark.skipif(NO_DEVICE is not None, reason=str(NO_DEVICE))
def test_a_modelled_step_accounts_for_its_products_and_its_bytes():
    result = model_one_block("resident", "fsdp2")
    lookup_and_norms = 4 * 2 * 0.07
    products = 6 * 8192 * (BLOCK + HEAD) / 500e9
    assert result.figures["compute"] == pytest.approx(products + lookup_and_norms)
    # Two gathers of the block and one of the root in bf16, and a reduction of each in fp32.
    ring = (8 * BLOCK + 6 * 2 * HEAD) * 31 / 32 / 1e9
    assert [result.figures[each] for each in rank.BYTES] == pytest.approx([ring] * 2, rel=1e-3)
    first, second = result.samples_ms["fsdp2"]
    assert first == pytest.approx(second, rel=1e-4)


@pytest.mark.skipif(NO_DEVICE is not None, reason=str(NO_DEVICE))
def test_modelled_lora_computes_and_sends_no_gradient_of_a_frozen_weight():
    result = model_one_block("lora", "ours")
    products = 4 * 2048 * (BLOCK + HEAD) / 500e9
    assert products < result.figures["compute"] < 1.25 * products
    assert 0 < result.figures["links"] < (4 * BLOCK + 2 * 2 * HEAD) / 1e9
    assert result.figures["network"] == 0


def test_a_failing_rank_is_reported():
    with pytest.raises(RankFailed, match="KeyError: 'no such arm'"):
        launch(measure_steps, Case(("no such arm",), (1,), memory=False))


def test_two_hosts_are_linked_and_then_removed():
    def output(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    try:
        with pytest.raises(KeyboardInterrupt), two_hosts() as (first, second):
            assert first.address in output(*first.command("ip", "route", "get", second.address))
            assert first.namespace in output("ip", "netns", "list").split()
            raise KeyboardInterrupt
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert not {first.namespace, second.namespace} & set(output("ip", "netns", "list").split())
