"""`mcore-fixes check` on made-up records. test_oracle.py has it on those of real jobs."""

import json
import math
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from mcore_fixes.cli import main
from tools import made_up_records as records

LAYERS = [f"decoder.layers.{n}.mlp.linear_fc{fc}.weight" for n in range(61) for fc in (1, 2)]
FEW = LAYERS[:12]
ODD = FEW[5]
NAN = np.full(128, math.nan)


def record(folder, change=None, names=FEW, ranks=2, steps=(1, 2), **fields):
    """A right run at that DP size. `change(held, step, rank)` gives another shard, or None."""
    for step in steps:
        for rank in range(ranks):
            held = [records.replicated(name, step) for name in names]
            held = [(change and change(each, step, rank)) or each for each in held]
            layout = {"TP": 1, "PP": 1, "DP": ranks}
            records.write(folder, step, rank, held, world_size=ranks, layout=layout, **fields)
    return folder


def with_gradient(held, gradient):
    return held._replace(gradient=np.array(gradient))


def routed(*counts):
    """All of each expert's tokens get a gradient."""
    return {"routed.decoder.layers.0.mlp": np.array([counts, counts], float)}


def scaling(factor, names=(ODD,), noise=0.0):
    def change(held, step, rank):
        name = held.shard.name
        rounding = records.unit_vector(f"rounding {name} {step}", 128)
        scale = factor if name in names else 1
        return with_gradient(held, [scale * g + noise * r for g, r in zip(held.gradient, rounding)])

    return change


@pytest.fixture
def check(capsys):
    def run(folder, against=None, as_json=True):
        arguments = ["check", str(folder), *(["--against", str(against)] if against else [])]
        status = main([*arguments, "--json"] if as_json else arguments)
        output = capsys.readouterr().out
        return status, json.loads(output) if as_json else " ".join(output.split())

    return run


def kinds(result):
    return [(each["kind"], each["tensor"], each["step"]) for each in result["findings"]]


@pytest.mark.parametrize("noise, unchecked", [(0, []), (0.005, [ODD])])
def test_rounding_hides_a_tiny_gradient_unless_it_is_the_same(noise, unchecked, tmp_path, check):
    reference = record(tmp_path / "reference", scaling(0.01), precision="bf16")
    run = record(tmp_path / "run", scaling(0.01, noise=noise), precision="bf16")
    status, result = check(run, reference)
    about_blocks, *of_tensors = result["not_checked"]  # these records have no blocks
    assert "activations were not compared" in about_blocks["reason"]
    assert (status, [each["tensor"] for each in of_tensors]) == (0, unchecked)


def test_a_right_run_passes_and_is_told_what_one_run_cannot_show(tmp_path, check):
    status, result = check(record(tmp_path))
    assert (status, result["ok"], result["findings"], result["not_checked"]) == (0, True, [], [])
    assert "One run cannot show" in check(tmp_path, as_json=False)[1]


def test_it_needs_no_framework(tmp_path, sandbox):
    sandbox.write("torch.py", "raise SystemExit('torch was imported')")
    done = sandbox.python("-m", "mcore_fixes", "check", record(tmp_path / "run"))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("quantity", ["weights", "gradient"])
def test_copies_that_differ(tmp_path, check, quantity):
    def change(held, step, rank):
        if (held.shard.name, step, rank) == (ODD, 2, 3):
            return held._replace(**{quantity: 1.01 * getattr(held, quantity)})

    status, result = check(record(tmp_path, change, ranks=4, norm=math.sqrt(len(FEW))))
    assert (status, result["ok"], kinds(result)) == (1, False, [("replicas", ODD, 2)])
    assert "on rank 3 is not that on ranks 0-2" in check(tmp_path, as_json=False)[1]


def test_a_wrong_norm_names_the_fix_that_was_off(tmp_path, check):
    settings = {"clip_grad": 1, "perform_initialization": False, "tensor_model_parallel_size": 2}
    fields = {"norm": math.sqrt(len(FEW)) / 2, "settings": settings}
    record(tmp_path / "off", fixes_off={"uninitialized-grad-norm": False}, **fields)
    status, result = check(tmp_path / "off")
    assert (status, kinds(result)) == (1, [("norm", None, 1), ("norm", None, 2)])
    assert result["findings"][0]["fixes"] == ["uninitialized-grad-norm"]
    text = check(tmp_path / "off", as_json=False)[1]
    assert "off by 50%, of which rounding explains 0.00119%" in text
    assert "used 1.73205, and the gradient's is 3.4641" in text
    assert "No fix of mcore-fixes explains" in check(record(tmp_path, **fields), as_json=False)[1]


def test_norms_that_differ_between_ranks(tmp_path, check):
    held = [records.replicated(name) for name in FEW]
    record(tmp_path, steps=[1])
    records.write(tmp_path, 1, 1, held, world_size=2, layout={"TP": 1, "PP": 1, "DP": 2}, norm=9)
    [finding] = check(tmp_path)[1]["findings"]
    assert (finding["kind"], finding["ranks"]) == ("norm", [1])


def test_a_tensor_without_a_gradient(tmp_path, check):
    assert kinds(check(record(tmp_path, scaling(0)))[1]) == [("no-gradient", ODD, 1)]


@pytest.mark.parametrize("tokens, with_gradient, status", [(0, 0, 0), (5, 0, 0), (5, 5, 1)])
def test_an_expert_needs_a_gradient_only_if_one_of_its_tokens_got_one(
    tmp_path, check, tokens, with_gradient, status
):
    experts = [f"decoder.layers.0.mlp.experts.{n}.linear_fc1.weight" for n in (0, 1)]
    entries = {"routed.decoder.layers.0.mlp": np.array([[7, tokens], [7, with_gradient]], float)}
    record(tmp_path, scaling(0, experts[1:]), [*FEW, *experts], entries=entries)
    assert check(tmp_path)[0] == status


def test_nan_is_a_finding_unless_the_loss_scaler_skipped_the_step(tmp_path, check):
    def change(held, step, rank):
        return with_gradient(held, NAN) if (held.shard.name, step) == (ODD, 1) else None

    assert kinds(check(record(tmp_path / "bf16", change))[1]) == [("not-finite", ODD, 1)]
    record(tmp_path, change, steps=[1], has_loss_scale=True, was_skipped=True)
    assert check(tmp_path)[0] == 2
    assert check(record(tmp_path, steps=[2], has_loss_scale=True))[0] == 0


@pytest.mark.parametrize(
    "precision, noise, factor, status",
    [("fp32", 1e-5, 1, 0), ("fp32", 1e-5, 1.1, 1), ("bf16", 0.02, 1, 0), ("bf16", 0.02, 1.25, 1)],
)
def test_one_scaled_gradient(tmp_path, check, precision, noise, factor, status):
    run = record(tmp_path / "run", scaling(factor, noise=noise), precision=precision)
    found, result = check(run, record(tmp_path / "reference", ranks=1, precision=precision))
    assert (found, kinds(result)) == (status, [("differs", ODD, 1)] * status)
    for finding in result["findings"]:
        assert finding["scale"] == pytest.approx(factor, abs=0.01)


def test_noise_that_would_hide_a_bug_is_no_all_clear(tmp_path, check):
    run = record(tmp_path / "run", scaling(1, noise=0.2), precision="bf16")
    status, text = check(run, record(tmp_path / "reference", precision="bf16"), as_json=False)
    assert status == 2 and "in fp32" in text
    assert "is 20.0% off, and the noise would hide an error of 40%" in text


def test_a_gross_bug_in_every_gradient_is_not_taken_for_noise(tmp_path, check):
    run = record(tmp_path / "run", scaling(1, noise=0.9), precision="bf16")
    assert len(check(run, record(tmp_path / "reference", precision="bf16"))[1]["findings"]) == 12


def test_an_all_clear_says_what_it_would_have_seen(tmp_path, check):
    run = record(tmp_path / "run", scaling(1, noise=0.02), precision="bf16")
    status, text = check(run, record(tmp_path / "reference", precision="bf16"), as_json=False)
    assert status == 0 and "the median matrix's gradient, 9.6%" in text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_losses_that_differ_by_two_percent(tmp_path, check, precision):
    run = record(tmp_path / "run", entries={"loss": np.array([2.55, 1])}, precision=precision)
    status, result = check(run, record(tmp_path / "reference", precision=precision))
    assert (status, kinds(result)) == (1, [("differs", None, 1)])
    assert "The loss is 2.55, and 2.5 in the reference" in result["findings"][0]["detail"]


def test_the_factor_that_all_gradients_share_is_named(tmp_path, check):
    run = record(tmp_path / "run", scaling(1 / 4, FEW), ranks=4)
    text = check(run, record(tmp_path / "reference", ranks=1), as_json=False)[1]
    assert "All gradients are off by a factor of 0.25, which is 1/DP" in text


def test_the_last_bits_of_updates_at_a_rate_of_zero_are_no_finding(tmp_path, check):
    def last_bits(seed):
        return lambda held, *_: held._replace(update=1e-16 * records.unit_vector(seed, 64))

    run, reference = (record(tmp_path / n, last_bits(n), steps=[1], lr=0) for n in "ab")
    assert check(run, reference)[0] == 0


@pytest.mark.parametrize("optimizer, status", [("muon", 0), ("adam", 1)])
def test_muons_blockwise_updates_may_depend_on_tp(tmp_path, check, optimizer, status):
    settings = {"clip_grad": 1, "optimizer": optimizer, "muon_tp_mode": "blockwise"}
    held = [records.replicated(name) for name in FEW]
    records.write(tmp_path / "reference", 1, 0, held, settings=settings)
    other = [each._replace(update=each.update[::-1]) for each in held]
    records.write(tmp_path / "run", 1, 0, other, settings=settings, layout={"TP": 2, "DP": 1})
    found, result = check(tmp_path / "run", tmp_path / "reference")
    assert found == status and ("blockwise" in str(result["not_checked"])) == (status == 0)


def test_sixty_one_layers_make_one_line(tmp_path, check):
    run = record(tmp_path / "run", scaling(0.5, LAYERS[::2]), LAYERS)
    status, text = check(run, record(tmp_path / "reference", names=LAYERS), as_json=False)
    assert status == 1 and text.startswith("FOUND")
    assert "starts at decoder.layers.60.mlp.linear_fc1.weight" in text
    sizes = "50% off, 0.5x the reference; rounding explains 0.02%"
    assert f"decoder.layers.[0-60].mlp.linear_fc1.weight: {sizes}" in text


def test_a_resumed_run_with_another_learning_rate(tmp_path, check):
    def change(held, step, rank):
        return held._replace(update=10 * held.update)

    whole = record(tmp_path / "whole", steps=[1, 2, 3, 4])
    assert check(record(tmp_path / "right", steps=[3, 4]), whole)[0] == 0
    status, text = check(record(tmp_path / "wrong", change, steps=[3, 4], lr=0.01), whole, False)
    assert status == 1 and "The learning rate is 0.01, and 0.001 in the reference" in text


def test_clipping_by_a_noisy_norm_is_no_wrong_update(tmp_path, check):
    """In bf16 one large, noisy gradient makes the norm smaller, and so every update larger."""

    def change(size, update_scale):
        def changed(held, step, rank):
            scale, scatter = (size, size / 4) if held.shard.name == ODD else (1, 0.055)
            noise = records.unit_vector(f"noise {held.shard.name} {size} {step}", 128)
            gradient = [scale * g + scatter * n for g, n in zip(held.gradient, noise)]
            held = with_gradient(held, gradient)
            return held._replace(update=update_scale * held.update)

        return changed

    reference = record(tmp_path / "reference", change(100, 1), steps=[1], precision="bf16")
    for update_scale, is_wrong in [(1.3, False), (3, True)]:
        run = record(
            tmp_path / str(is_wrong), change(75, update_scale), steps=[1], precision="bf16"
        )
        assert bool(check(run, reference)[1]["findings"]) == is_wrong


def test_an_expert_whose_first_token_comes_in_one_run_only_is_not_checked(tmp_path, check):
    """Rounding rerouted that token. Adam takes a whole step where the reference only decays."""
    expert = "decoder.layers.0.mlp.experts.2.linear_fc1.weight"

    def change(first_step_with_a_token):
        def changed(held, step, rank):
            if held.shard.name != expert:
                return held
            if step == first_step_with_a_token:
                return with_gradient(held, [0.02 * each for each in held.gradient])
            idle = with_gradient(held, [0.0] * 128)
            return idle._replace(update=held.update / 50)

        return changed

    fields = {"names": [*FEW, expert], "precision": "bf16"}
    run = record(tmp_path / "run", change(2), entries=routed(50, 50, 0), **fields)
    reference = record(tmp_path / "reference", change(None), entries=routed(50, 50, 0), **fields)
    status, result = check(run, reference)
    assert (status, kinds(result)) == (0, [])
    assert expert in [each["tensor"] for each in result["not_checked"]]


def other_weights(held, step, rank):
    return held._replace(weights=held.weights[::-1])


@pytest.mark.parametrize(
    "difference, way_out",
    [
        ({"change": other_weights}, "load one checkpoint"),
        ({"entries": records.batch_of(77)}, "--global-batch-size"),
        ({"dropout": [0.1]}, "--hidden-dropout 0"),
        ({"steps": [7, 8]}, "MCORE_FIXES_RECORD_STEPS=7,8"),
        ({"names": ["another.weight"]}, "the same model"),
    ],
)
def test_runs_that_cannot_be_compared(tmp_path, check, difference, way_out):
    run, reference = record(tmp_path / "run", **difference), record(tmp_path / "reference")
    status, result = check(run, reference)
    assert (status, result["ok"], result["findings"]) == (2, False, [])
    assert way_out in result["cannot_judge"][0]


def test_a_resumed_run_that_reads_its_data_from_the_start_is_told_so(tmp_path, check):
    reference = record(tmp_path / "reference", steps=(1, 2, 3))
    run = record(tmp_path / "run", steps=[3], entries=records.batch_of(1))
    status, result = check(run, reference)
    assert status == 2 and "resume its data loader" in result["cannot_judge"][0]


def test_a_resumed_run_that_counts_its_steps_anew_is_paired_by_batch(tmp_path, check):
    def third_step(held, step, rank):
        return records.replicated(held.shard.name, step=3)

    reference = record(tmp_path / "reference", steps=(1, 2, 3))
    run = record(tmp_path / "run", third_step, steps=[1], entries=records.batch_of(3))
    assert check(run, reference)[0] == 0


@pytest.mark.parametrize("own, others", [((1, 2, 3), (1, 2)), ((1, 2), (1, 2, 3))])
def test_a_step_that_one_side_lacks_is_named(tmp_path, check, own, others):
    status, result = check(record(tmp_path / "a", steps=own), record(tmp_path / "b", steps=others))
    assert status == 0 and "Step 3 was not compared" in str(result["not_checked"])


def test_a_run_cannot_be_its_own_reference(tmp_path, check):
    run = record(tmp_path / "run")
    (tmp_path / "link").symlink_to(run)
    for same in (run, tmp_path / "link", shutil.copytree(run, tmp_path / "copy")):
        status, result = check(run, same)
        assert status == 2 and "one and the same recording" in result["cannot_judge"][0]
    assert check(run, record(tmp_path / "another job"))[0] == 0


@pytest.mark.parametrize("first, second", [([3], [1, 2]), ([1, 2], [1])])
def test_stale_steps_of_an_earlier_attempt_are_no_all_clear(tmp_path, check, first, second):
    record(tmp_path, steps=first, job="7", attempt="first", started=1)
    record(tmp_path, scaling(0), steps=second, job="7", attempt="second", started=2)
    status, text = check(tmp_path, as_json=False)
    assert status == 2 and "more than one run" in text


def test_a_job_that_resumes_into_its_folder_is_judged_by_itself(tmp_path, check):
    record(tmp_path, attempt="first", started=1)
    assert check(record(tmp_path, steps=[3], attempt="second", started=2))[0] == 0
    record(tmp_path, scaling(0), steps=[3], attempt="third", started=3)
    assert kinds(check(tmp_path)[1]) == [("no-gradient", ODD, 3)]


def test_output_that_cannot_be_written_is_no_finding(tmp_path, sandbox):
    run = record(tmp_path / "l\N{LATIN SMALL LETTER A WITH DIAERESIS}ufe")
    command = "-m", "mcore_fixes", "check", run
    assert sandbox.python(*command, PYTHONIOENCODING="ascii").returncode == 0
    code = "import sys; from mcore_fixes.cli import main; sys.stdout = open('/dev/full', 'w')"
    done = sandbox.python("-c", f"{code}; import os; os._exit(main(['check', sys.argv[1]]))", run)
    assert done.returncode == 2 and "cannot be written" in done.stderr


def test_records_of_format_1_give_the_findings_that_they_gave(tmp_path, check):
    """mcore-fixes 0.3.0 wrote them in the oracle's cases of those names, and judged them."""
    with tarfile.open(Path(__file__).with_name("stored") / "records-format-1.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    cases = json.loads((tmp_path / "findings.json").read_text())
    assert sorted(each["status"] for each in cases.values()) == [0, 1, 1, 1]
    for name, before in cases.items():
        status, result = check(tmp_path / name / "run", tmp_path / name / "reference")
        keys = "kind", "tensor", "step", "quantity", "fixes"
        found = [[each[key] for key in keys] for each in result["findings"]]
        assert status == before["status"], name
        assert [each for each in found if each in before["findings"]] == before["findings"], name
        assert {each[0] for each in found} == {each[0] for each in before["findings"]}, name


def sealed(content):
    return content + zlib.crc32(content).to_bytes(4, "little")


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda content: b"", "cut short"),
        (lambda content: content[:-100], "cut short"),
        (lambda content: content.replace(b"\n", b"\r\n"), "not as text"),
        (lambda content: content.replace(b'"format":2', b'"format":3'), "format 3"),
        (lambda content: sealed(content[:-8]), "its content"),
        (lambda content: sealed(b'{"format":1,"a":1}\n'), "its content"),
        (lambda content: sealed(content[:-4].replace(b'"<f4"', b'"|O"')), "its content"),
    ],
)
def test_a_damaged_file(tmp_path, check, damage, cause):
    path = record(tmp_path) / "model0-step2-rank1.record"
    path.write_bytes(damage(path.read_bytes()))
    status, text = check(tmp_path, as_json=False)
    assert status == 2 and path.name in text and cause in text


def test_missing_ranks_mixed_runs_and_no_records(tmp_path, check):
    assert "holds no record" in check(tmp_path, as_json=False)[1]
    assert "is not a folder" in check(tmp_path / "typo", as_json=False)[1]
    record(tmp_path, ranks=4)
    (tmp_path / "model0-step1-rank2.record").unlink()
    status, text = check(tmp_path, as_json=False)
    assert status == 2 and "from rank 2" in text
    status, text = check(record(tmp_path, ranks=2), as_json=False)
    assert status == 2 and "more than one run" in text


def test_what_was_not_recorded_is_listed(tmp_path, check):
    status, result = check(record(tmp_path, unplaced={"it is odd": ["vision.weight"]}))
    assert status == 0 and [each["tensor"] for each in result["not_checked"]] == [
        "vision.weight",
        None,  # the norm
    ]
    assert "in what was checked" in check(tmp_path, as_json=False)[1]


def test_without_the_variable_nothing_is_loaded_for_recording(sandbox):
    code = "import sys, mcore_fixes; assert ('mcore_fixes.record' in sys.modules) is {}"
    sandbox.run(code.format(False))
    sandbox.run(code.format(True) + " and 'torch' not in sys.modules", MCORE_FIXES_RECORD="run")
