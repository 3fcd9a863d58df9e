import pytest

from ecosched import config
from ecosched.errors import InputError


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('regoin = "DE"', "line 3: There is no setting 'regoin'.\nDid you mean region?"),
        ("region = 5", "line 3: region must be text.\nPut its value in double quotes."),
        ('"max_cpus" = 2.5', "line 3: max_cpus: '2.5' cannot be used.\nGive a whole number"),
        ("pue = true", "line 3: pue: 'True' cannot be used.\nGive a number"),
        ('region = ["DE"]', "line 3: region is a list."),
        ('[grid]\nregion = "DE"', "line 3: grid is a section."),
        ("region = DE", "at line 3"),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_wrong_setting_names_its_line_and_the_remedy(tmp_path, line, expected, ending):
    path = tmp_path / "config.toml"
    text = f"# region, pue = see the manual\nmin_saving = 3\n{line}\n".replace("\n", ending)
    path.write_bytes(text.encode("utf-8-sig"))
    with pytest.raises(InputError) as error:
        config.load(path)
    assert expected in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_notepad_reads_like_any_other(tmp_path, encoding):
    path = tmp_path / "config.toml"
    path.write_bytes('region = "DE"\r\nintensity = 120\r\n'.encode(encoding))
    assert config.load(path) == config.Config(region="DE", intensity="120")
