"""What the commands share, and the forecast command."""

import errno
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import xarray as xr

import sdecast
from sdecast.__main__ import COMMANDS, main
from sdecast.commands import cli
from sdecast.storage.files import check_output, write_dataset


def run(line):
    main(shlex.split(line))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDECAST_DEBUG", raising=False)


@pytest.fixture
def workspace(model, weather):
    weather.to_netcdf("data.nc")
    sdecast.save(model, "model")


def test_help_imports_no_heavy_library():
    script = f"""
import contextlib, sys
from sdecast.__main__ import main
for line in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*line, "--help"])
assert not {{"torch", "xarray", "pandas", "numpy"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("usage: sdecast") == len(COMMANDS) + 1, result.stderr


@dataclass
class Shape:
    widths: tuple[int, ...] = (8, 16)
    blocks: int = 1


@dataclass
class Settings:
    """Args:
    seed: Fixes 100% of the noise.
    """

    seed: int = 17
    learning_rate: float = 0.01
    test_from: str | None = None
    minutes: float | None = 5
    steps: int | list[int] | None = None
    shape: Shape = field(default_factory=Shape)


def parse(line, content=None, **more):
    if content is not None:
        Path("s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    flags = {"--data": {"required": True}, "--overwrite": {}, "--config": {}} | more | cli.flags_of(Settings())
    return cli.Parser("try", None, flags).keywords(shlex.split(line))


def test_only_the_given_settings_are_passed_on_but_help_shows_the_defaults(capsys):
    assert parse("--data a --shape.blocks 2") == {"data": ["a"], "overwrite": False, "shape": {"blocks": 2}}
    with pytest.raises(SystemExit):
        parse("--help")
    assert "Default: 17." in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "line", ["--seed 4 --shape.widths [8] --config s.yaml", "--config s.yaml --seed 4 --shape.widths [8]"]
)
def test_flags_override_a_configuration_file_wherever_they_stand(line):
    given = parse(line, "data: a\nseed: 3\nminutes: null\nlearning_rate:\nshape: {blocks: 2, widths: [4]}")
    assert given == {
        "data": ["a"],
        "overwrite": False,
        "seed": 4,
        "minutes": None,
        "shape": {"blocks": 2, "widths": [8]},
    }


CLEAN = "data: [é.nc, 'no']\noverwrite: true\nlearning_rate: 0.001\ntest_from: '2021-05-01'\nshape:\n  widths: [4, 8]\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("  ", "\t").replace(": ", ":\t"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        CLEAN.replace("_", "-").replace("0.001", "1e-3").replace("'", "").replace("true", "Yes"),
        CLEAN.replace("shape:\n  widths: [4, 8]", "shape.widths: 4, 8  # small"),
        CLEAN.replace("[4, 8]", "\n  - 4\n  - 8"),
        '{\n\t"data":["\\u00e9.nc","no"],"overwrite":true,\n\t"learning_rate":1E-3,"test_from":"2021-05-01",'
        '"shape":{"widths":[4,8]}}',
    ],
)
def test_a_configuration_file_reads_the_same_however_it_was_saved(content):
    expected = {"overwrite": True, "learning_rate": 0.001, "test_from": "2021-05-01", "shape": {"widths": [4, 8]}}
    assert parse("--config s.yaml", content) == expected | {"data": ["é.nc", "no"]}


@pytest.mark.parametrize(
    ("text", "steps"), [("1e4", 10_000), ("3.0", 3), (f"{2**62 + 1}", 2**62 + 1), ("[1e3]", [1000]), ("5, 6", [5, 6])]
)
def test_whole_numbers_may_be_typed_in_any_way(text, steps):
    assert parse("--data a --config s.yaml", f"steps: {text}")["steps"] == steps
    assert parse(f"--data a --steps '{text}'")["steps"] == steps


@pytest.mark.parametrize("text", ["32,64", "[32,64]", "'32, 64'", "'(32 64)'"])
def test_widths_may_be_typed_in_any_way(text):
    assert parse(f"--data a --shape.widths {text}")["shape"] == {"widths": [32, 64]}


@pytest.mark.parametrize(
    ("line", "content"),
    [
        ("--above a=1,2 b=3", ""),
        ("--above a=1,2 --above b=3", "above: c=4"),
        ("", "above: ['a=1,2', b=3]"),
        ("", "above:\n  a: [1, 2]\n  b: 3"),
    ],
)
def test_numbers_by_name_may_be_repeated_or_nested(line, content):
    assert parse(f"--data a {line} --config s.yaml", content, **{"--above": cli.BY_NAME})["above"] == ["a=1,2", "b=3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nlerning_rate: 1", "line 2: lerning_rate is not a setting. Did you mean learning_rate?"),
        ("test_from: a\ntest-from: b", "line 2: test-from is set twice"),
        ("shape: {blocks: 1}\nshape.blocks: 2", "line 2: shape.blocks is set twice"),
        ("shape:\nblocks: 2", "line 2: blocks is not a setting. Did you mean shape.blocks?"),
        ("shape: 3", "shape needs indented entries"),
        ("seed:\n  minutes: 3", "Check the indentation"),
        ("learning_rate: 0,01", "line 1: learning_rate: '0,01' is not a number"),
        ("seed: 1.5", "is not a whole number"),
        ("seed:3", "a space after the colon"),
        ("seed: 1\ndata: [a\nminutes: 2", "line 3 is not YAML or JSON"),
        ("# café".encode("cp1252"), "Save it as UTF-8"),
        pytest.param("#" * 2**21, "too long", id="long"),
    ],
)
def test_a_faulty_configuration_file_is_refused_by_line_and_cause(content, message):
    with pytest.raises(ValueError) as error:
        parse("--data a --config s.yaml", content)
    assert str(error.value).startswith("s.yaml") and message in str(error.value)


def test_a_full_disk_is_named(capsys):
    def command():
        raise OSError(errno.ENOSPC, "No space left on device", "f.nc")

    with pytest.raises(SystemExit):
        cli.run(cli.Parser("try", None, {}), command, [])
    assert "The disk is full while writing f.nc" in capsys.readouterr().err


def test_the_forecast_command_writes_the_python_forecast(workspace, model, weather):
    Path("f.yaml").write_text("leads: [15min, 30min..1h]\ninit: 2021-01-02..2021-01-02T06\nmembers: 2\nout: f.nc")
    run("forecast model --data data.nc --config f.yaml --seed 2")
    xr.testing.assert_equal(xr.load_dataset("f.nc"), model.forecast(weather.isel(time=[4, 5]), "15min,30min,1h", 2, 2))
    run("forecast model --data data.nc --leads 0h --keep --below t850=270 --out f.nc --overwrite")
    (probability,) = xr.load_dataset("f.nc").values()
    assert (probability.squeeze().values == (weather.t850[-1] < 270).values).all()


def test_a_model_of_levels_starts_from_a_file_that_has_the_level_in_the_name(weather, tiny):
    plain = weather[["z500"]].rename(z500="z").assign_coords(level=500)
    sdecast.save(model := sdecast.fit(plain, tiny), "model")
    weather.assign(z850=weather.z500 / 4).to_netcdf("data.nc")
    run("forecast model --data data.nc --leads 6h --members 2 --out f.nc")
    written = xr.load_dataset("f.nc")
    assert list(written) == ["z500"]
    assert (written.z500.values == model.forecast(plain.isel(time=[-1]), "6h", 2).z.values).all()


def test_a_tilde_in_a_configuration_file_is_the_home_folder():
    Path("s.yaml").write_text("out: ~/f.nc")
    parser = cli.Parser("try", None, {"--out": {}, "--config": {}})
    assert parser.keywords(["--config", "s.yaml"]) == {"out": Path.home() / "f.nc"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent --out f.nc", "not a model folder"),
        ("model --out f.csv", "must end in .nc"),
        ("model --out data.nc", "already exists"),
        ("model --out data.nc --overwrite", "would change data.nc, which is an input"),
        ("model --out data.nc/f.nc", "not a writable folder"),
        ("model --out f.nc --init 2021-01-01T05", "nearest time is 2021-01-01T06:00"),
        ("model --out f.nc --leads 6", "with a unit"),
        ("model --out f.nc --members 999999999", "999,999,999 members x 5 leads"),
        ("model --out f.nc --above 273", "as in t2m=300"),
        ("model --out f.nc --device cuda:99", "device 'cuda:99'"),
        ("model --out f.nc --config absent.yaml", "absent.yaml"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(workspace, line, message, capsys):
    def files():
        return {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")}

    before = files()
    with pytest.raises(SystemExit) as stop:
        run(f"forecast {line} --data data.nc")
    (error,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and message in error
    assert files() == before


def test_a_folder_that_holds_only_a_killed_write_counts_as_empty():
    Path("run/.partial-abc").mkdir(parents=True)
    check_output(Path("run"), False, ("model.json",))
    Path("run/notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="holds other files"):
        check_output(Path("run"), True, ("model.json",))


def test_a_failed_write_leaves_the_old_file_and_no_litter(weather, monkeypatch):
    def fill_the_disk(self, path):
        path.write_bytes(b"half")
        raise RuntimeError("NetCDF: HDF error")

    weather.to_netcdf("data.nc")
    monkeypatch.setattr(xr.Dataset, "to_netcdf", fill_the_disk)
    with pytest.raises(OSError, match=r"disk may be full|No space"):
        write_dataset(weather + 1, Path("data.nc"), overwrite=True)
    xr.testing.assert_equal(xr.load_dataset("data.nc"), weather)
    assert [file.name for file in Path().iterdir()] == ["data.nc"]
