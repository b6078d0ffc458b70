"""What a GPU would refuse or wait for, under the stand-in that keeps host and device apart."""

import re
from pathlib import Path

import pytest
import torch

import mcore_fixes
from mcore_fixes import projects
from mcore_fixes.check import judge
from mcore_fixes.fix import Releases
from mcore_fixes.standins import training as training_on_cpu
from mcore_fixes.verify import worker
from tests.strict import devices, rules
from tools.oracle import building, training
from tools.oracle.options import case_of

from .conftest import each_case, import_plugin, on_ranks

PACKAGE = Path(mcore_fixes.__file__).parent


@pytest.mark.parametrize(
    "code, fault",
    [
        ("gpu + host", "mixes devices"),
        ("torch.cat([gpu, torch.zeros(2)])", "mixes devices"),
        ("torch.where(gpu > 0, gpu, torch.arange(2.0))", "mixes devices"),
        ("host[gpu.long()]", "mixes devices"),
        ("gpu.numpy()", "mixes devices"),
        ("(gpu.requires_grad_() * 2).sum().backward(); gpu.grad * host", "mixes devices"),
        ("dist.all_reduce(host)", "gives NCCL a host tensor"),
        ("dist.all_reduce(torch.tensor(1), group=dist.new_group([0]))", "gives NCCL a host tensor"),
        ("gpu.sum().item()", "synchronises"),
        ("bool(gpu.any())", "synchronises"),
        ("gpu.tolist()", "synchronises"),
        ("gpu.nonzero()", "synchronises"),
        ("torch.equal(gpu, gpu)", "synchronises"),
        ("gpu[gpu > 0]", "synchronises"),
        ("gpu.cpu()", "synchronises"),
        ("host.to(gpu.device)", "synchronises"),
        ("torch.tensor([1], device=gpu.device)", "synchronises"),
        ("torch.cuda.synchronize()", "synchronises"),
        ("gpu * host.sum() + torch.ones(2, device=gpu.device) + gpu.new_zeros(2)", None),
        ("gpu + host.cuda(non_blocking=True); host.sum().item(); dist.all_reduce(gpu)", None),
        ("dist.all_reduce(host, group=dist.new_group([0], backend='gloo'))", None),
    ],
)
def test_each_check_can_fail(code, fault):
    def work():
        with devices.apart() as mode:
            tensors = {"gpu": torch.ones(2, device="cuda"), "host": torch.ones(2)}
            exec(
                compile(code, PACKAGE / "fixes/new.py", "exec"),
                {"torch": torch, "dist": torch.distributed, **tensors},
            )
        return rules.list_faults(mode.notes)

    [faults] = on_ranks(work, 1)
    assert [f"new.py:1 {fault}" in each for each in faults] == ([True] if fault else [])


@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_wait_that_the_catalogue_names_is_a_fault_only_during_a_capture(is_capturing):
    code = compile("torch.ones(1, device='cuda').item()", PACKAGE / "fixes/_summing.py", "exec")
    with devices.apart(is_capturing) as mode:
        exec(code)
    assert len(rules.list_faults(mode.notes)) == is_capturing


def test_the_catalogue_names_each_wait():
    catalogue = "".join(page.read_text() for page in (PACKAGE.parent / "docs/fixes").glob("*.md"))
    for fix_id in (*rules.MAY_SYNCHRONISE.values(), *rules.PATCHES_MAY_SYNCHRONISE.values()):
        entry = catalogue.partition(f"\n## {fix_id}\n")[2].partition("\n## ")[0]
        assert re.search(r"\*\*Synchronises:\*\*", entry), fix_id


@each_case
def test_reproducer(fix, project):
    reproducer = worker.reproducer(fix.id)

    def work():
        import_plugin()
        with devices.apart() as mode:
            assert worker.run(fix.id, project) in (None, reproducer.RIGHT)
        rules.assert_no_fault(mode.notes)

    on_ranks(work, reproducer.RANKS, None if getattr(reproducer, "BACKEND", None) else "gloo")


@pytest.mark.parametrize(
    "name, is_recorded",
    [
        ("bf16+dp+dist-opt", True),
        ("bf16+dp+ep+expert-bias+shared-expert", True),
        ("sp+etp1+z-loss+per-token", False),
        ("cp+uneven+mtp+untied", False),
        *(
            pytest.param(name, is_recorded, marks=pytest.mark.beyond_ci)
            for name in ["pp+recompute+frozen", "dp+global-aux+padding-mask", "tp+mla", "dp+fsdp"]
            for is_recorded in (False, True)
        ),
    ],
)
def test_steps_whose_passes_are_captured(name, is_recorded, tmp_path):
    """As a whole iteration's CUDA graph would be, from the second step on. A recording's is not."""
    case = case_of(name).with_(num_layers=2)
    if case.has_padding_mask and not Releases("0.16").include(projects.version("megatron-core")):
        pytest.skip("this release takes no padding mask")

    def work():
        training_on_cpu.install()
        logged = import_plugin()
        if is_recorded:
            training.start_recording(tmp_path, "1")
        with devices.apart() as mode:
            models, optimizer = building.build(case)
            for step in range(2):
                mode.is_capturing = step > 0 or not is_recorded
                training.forward_and_backward(case, models, optimizer, step)
                mode.is_capturing = False
                optimizer.step()
        rules.assert_no_fault(mode.notes)
        assert mode.kernels > 500 and not any("does not understand" in line for line in logged)
        return sum(count for note, count in mode.notes.items() if "/record/" in note.file)

    waits = on_ranks(work, case.world_size)
    if is_recorded:
        assert judge(tmp_path).exit_status == 0 and 0 < max(waits) < 40
