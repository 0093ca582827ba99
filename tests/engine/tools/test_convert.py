import json
import os
import shutil
from pathlib import Path

import jax
import pytest

from tests.conftest import SMALL
from tests.disks import small_disk
from tests.engine.helpers import greedy, random_prompts, run_in_process, slow, tokens_of
from tests.tiny import edit_json
from tokenloom.engine import LLM, StartupError
from tokenloom.engine.tools import convert as converting
from tokenloom.engine.tools import destination

FIXTURES = Path(__file__).parents[1] / "checkpoints"
pytestmark = pytest.mark.usefixtures("one_bucket")


def convert(*arguments):
    run_in_process("convert", *arguments)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def generate(model, **settings):
    with LLM(model, **SMALL | settings) as llm:
        return llm.generate([*random_prompts(0, [40]), "the quick brown"], greedy())


@pytest.fixture(scope="module")
def converted(family_model, tmp_path_factory):
    convert(family_model("qwen2"), out := tmp_path_factory.mktemp("converted") / "out")
    return out


@pytest.mark.usefixtures("one_bucket")
@pytest.mark.parametrize(
    ("family", "settings"),
    [slow("gpt2", {}), ("qwen2", {"quantization": "int8"}), slow("mixtral", {"dtype": "bfloat16"})],
)
def test_a_checkpoint_gives_exactly_what_its_source_does(family, settings, family_model, tmp_path):
    source = shutil.copytree(family_model(family), tmp_path / "source")
    expected = generate(source, **settings)
    convert(source, tmp_path / "out", *(f"--{name}={value}" for name, value in settings.items()))
    shutil.rmtree(source)
    assert (
        generate(tmp_path / "out", dtype="auto" if "dtype" in settings else "float32") == expected
    )


@pytest.mark.slow
@pytest.mark.usefixtures("one_bucket")
def test_it_restores_onto_another_number_of_devices(converted, family_model):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    spread = generate(converted, tensor_parallel_size=4)
    assert tokens_of(spread) == tokens_of(generate(family_model("qwen2")))


@pytest.mark.usefixtures("one_bucket")
@pytest.mark.parametrize("name", ["format-1", "format-1-int8"])
def test_a_checkpoint_of_every_released_format_still_opens(name):
    """The folders must never be written again. The expected values are transformers'."""
    expected = json.loads((FIXTURES / "expected.json").read_text())
    with LLM(FIXTURES / name, **SMALL) as llm:
        (result,) = llm.generate([expected["prompt"]], greedy(0, prompt_logprobs=0))
    logprobs = [entry.logprob for entry in result.prompt_logprobs[1:]]
    assert logprobs == pytest.approx(expected["logprobs"], abs=0.1 if "int8" in name else 2e-3)


def test_nothing_is_overwritten_unasked(converted, byte_model, tmp_path):
    out = shutil.copytree(converted, tmp_path / "out")
    other = shutil.copytree(byte_model, tmp_path / "other")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="--overwrite"):
        convert(byte_model, out)
    with pytest.raises(SystemExit, match="not a converted checkpoint"):
        convert(byte_model, other, "--overwrite")
    assert contents(tmp_path) == before
    convert(out, out, "--overwrite", "--quantization=int8")
    assert json.loads((out / "tokenloom.json").read_text())["quantization"] == "int8"
    assert sorted(tmp_path.iterdir()) == [other, out]


@pytest.fixture
def out(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "out")


@pytest.fixture
def as_in_a_bucket(monkeypatch):
    """OUT is a folder here, but is treated as a URL is."""
    monkeypatch.setattr(destination, "is_url", lambda path: True)


def assert_refused_untouched(named, model, out):
    before = contents(out.parent)
    with pytest.raises(SystemExit, match=named):
        convert(model, f"{out}/", "--overwrite")
    assert contents(out.parent) == before


@pytest.mark.parametrize("name", ["README.md", "scores.json", "runs/a.txt", "weights/mine.npy"])
def test_overwrite_spares_what_convert_did_not_write(name, byte_model, out):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("{}")
    assert_refused_untouched(f"holds {name.split('/')[0]}", byte_model, out)


def test_overwrite_spares_a_source_inside_out(byte_model, out):
    assert_refused_untouched("lies inside", shutil.copytree(byte_model, out / "source"), out)


def test_a_mount_point_is_refused_before_the_work(byte_model, out, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == out)
    assert_refused_untouched("mount point", byte_model, out)


def test_a_bucket_is_not_converted_in_place(out, as_in_a_bucket):
    assert_refused_untouched("the model itself", out, out)


def test_a_bucket_outlives_a_source_that_cannot_be_read(byte_model, out, as_in_a_bucket):
    source = shutil.copytree(byte_model, out.parent / "source")
    os.truncate(source / "model.safetensors", 10_000)
    assert_refused_untouched("cut short", source, out)


def test_an_unknown_kind_of_url_is_refused_by_name(byte_model, tmp_path):
    for paths in (byte_model, "gcs://a/b"), ("gcs://a/b", tmp_path / "out"):
        with pytest.raises(SystemExit, match="gcs://a/b is not a kind of URL"):
            convert(*paths)


def test_a_bucket_keeps_nothing_of_the_model_it_held(byte_model, out, as_in_a_bucket):
    (out / "additional_chat_templates").mkdir()
    (out / "additional_chat_templates/tool_use.jinja").write_text("old")
    convert(byte_model, out, "--overwrite")
    copies = set(os.listdir(byte_model)) - {"model.safetensors"}
    assert set(os.listdir(out)) == copies | {"tokenloom.json", "weights"}


@pytest.mark.parametrize("failing", [{"new"}, {"new", "old"}])
def test_a_failed_swap_never_loses_the_old_checkpoint(failing, byte_model, out, monkeypatch):
    before, rename = contents(out), Path.rename

    def unreliable(path, target):
        if path.name in failing:
            raise OSError("the disk failed")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(SystemExit, match="the disk failed") as refusal:
        convert(byte_model, out, "--overwrite")
    if "old" in failing:
        rename(Path(str(refusal.value).rpartition("kept in ")[2], "old"), out)
    assert contents(out) == before


def test_int8_tensors_are_not_taken_for_floats(tmp_path):
    out = shutil.copytree(FIXTURES / "format-1-int8", tmp_path / "out")
    edit_json(out / "tokenloom.json", quantization=None)
    with pytest.raises(StartupError, match=r"embedding\.weight.* is int8"):
        LLM(out, **SMALL)


def test_an_interrupted_convert_leaves_nothing_that_looks_finished(
    converted, tmp_path, monkeypatch
):
    old = shutil.copytree(converted, tmp_path / "old")
    before, write = contents(old), converting.write_group

    def interrupted(folder, block, tensors):
        write(folder, block, tensors)
        if block.layer == 0:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(converting, "write_group", interrupted)
        for out in old, tmp_path / "new":
            with pytest.raises(SystemExit, match="130"):
                convert(converted, out, "--overwrite")
    assert contents(old) == before
    with pytest.raises(StartupError, match="did not finish"):
        LLM(tmp_path / "new")
    convert(converted, tmp_path / "new", "--overwrite")
    assert generate(tmp_path / "new") == generate(converted)


# Converts onto a disk that has each of these many bytes free, and prints what came of it. With
# "unseen" the free space is misreported, as it is under a quota or beside another writer.
ON_A_SMALL_DISK = """
import os, shutil, sys
from pathlib import Path
from tokenloom.engine import StartupError
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.tools import convert, destination
model, out, space, *sizes = sys.argv[1:]
if space == "unseen":
    destination.free_bytes = lambda path: 2**60
ballast = Path(out).with_name("ballast")
for size in map(int, sizes):
    ballast.write_bytes(bytes(shutil.disk_usage(ballast.parent).free - size))
    try:
        convert.convert(EngineConfig(model=model), out, overwrite=True)
    except StartupError as error:
        print(error)
    ballast.unlink()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "replacing"), [("seen", False), ("seen", True), ("unseen", False)]
)
def test_a_full_disk_gives_one_line_and_no_checkpoint(space, replacing, converted, tmp_path):
    page = os.sysconf("SC_PAGE_SIZE")
    size = sum(-(-len(data) // page) * page for data in contents(converted).values())
    with small_disk(tmp_path, 4 * size) as disk:
        if replacing:
            shutil.copytree(converted, disk.seen / "out")
        before = sorted(disk.seen.rglob("*")), contents(disk.seen)
        sizes = map(str, [page, size * 9 // 10, size * 3 // 4, size // 2])
        run = disk.python("-c", ON_A_SMALL_DISK, converted, tmp_path / "out", space, *sizes)
        assert (run.returncode, run.stderr) == (0, "")
        if space == "seen":
            assert (sorted(disk.seen.rglob("*")), contents(disk.seen)) == before
        else:
            assert set(os.listdir(disk.seen / "out")) - {"weights"} == {"tokenloom.unfinished"}
    lines = run.stdout.splitlines()
    assert len(lines) == 4
    assert ("out needs at least" in lines[0]) == (space == "seen")
    cause = "it needs about " if space == "seen" else "its disk is full; "
    for line in lines[1:]:
        assert line.startswith(f"cannot write {tmp_path}/out: {cause}")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda out: edit_json(out / "tokenloom.json", format=3), "format 3.*upgrade"),
        (lambda out: edit_json(out / "tokenloom.json", quantization="int8"), "float32.*int8"),
        (lambda out: edit_json(out / "config.json", intermediate_size=8), "gate.weight.*shape"),
        (lambda out: shutil.rmtree(out / "weights/layer_1"), "layer_1"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused_clearly(damage, named, converted, tmp_path):
    damage(out := shutil.copytree(converted, tmp_path / "out"))
    with pytest.raises(StartupError, match=named):
        LLM(out, **SMALL)
