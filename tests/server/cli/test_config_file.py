import pytest

from tokenloom.engine import StartupError
from tokenloom.server.cli import build_parser
from tokenloom.server.cli.config_file import apply_config

# A file as users wrote it for the first release. Every later one must read it.
FILE = """model = "some/model"  # é
slice = "v6e-8"
port = 9000
max-num-seqs = 8
enable_prefix_caching = false
served_model_name = ["a", "b"]
override_generation_config = { temperature = 0.5 }

[architecture]
model_type = "llama"
"""
SETTINGS = {
    "command": "serve",
    "model": "some/model",
    "slice": "v6e-8",
    "port": 9000,
    "max_num_seqs": 8,
    "enable_prefix_caching": False,
    "served_model_name": ["a", "b"],
    "override_generation_config": '{"temperature": 0.5}',
    "architecture": '{"model_type": "llama"}',
}


@pytest.fixture
def read(tmp_path):
    def settings(content, *flags):
        (path := tmp_path / "mine.toml").write_bytes(content)
        return apply_config(vars(build_parser().parse_args(["serve", f"--config={path}", *flags])))

    return settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_is_read_however_it_was_saved(read, encoding):
    assert read(FILE.replace("\n", "\r\n").encode(encoding)) == SETTINGS


def test_flags_beat_the_file_and_another_model_drops_its_architecture(read):
    settings = read(FILE.encode(), "other/model", "--port=0", "--enable-prefix-caching")
    changed = {"model": "other/model", "port": 0, "enable_prefix_caching": True}
    assert settings == {k: v for k, v in (SETTINGS | changed).items() if k != "architecture"}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"max_model_length = 5", "'max_model_length'; the nearest is 'max_model_len'"),
        (b"port = '80'", "port must be an integer"),
        (b"port = true", "port must be an integer"),
        (b"dtype = 'half'", "dtype must be one of"),
        (b"architecture = 'llama'", "architecture must be a table"),
        (b"block_size = 4\nblock-size = 8", "set twice"),
        (b"[architecture]\nmax_num_seqs = 4", "max_num_seqs.*above"),
        (b"port =", "not valid TOML"),
        (b"\xff\xff\xff", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(read, content, named):
    with pytest.raises(StartupError, match=named):
        read(content)


def test_an_unknown_name_gets_the_nearest_shipped_one():
    with pytest.raises(StartupError, match=r"nearest is 'v6e-8-llama-3\.3-70b'"):
        apply_config({"config": "v6e-8-llama-70b"})
