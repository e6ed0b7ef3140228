import pytest

from trtllm_harmony_fix.base import keys
from trtllm_harmony_fix.base.files import BadInput
from trtllm_harmony_fix.base.keys import KeyRing
from trtllm_harmony_fix.launch.settings import SettingError, Settings

GOOD = "# The team\nann.lee sesame#1  # since May\n\nsesame-2\nJosé sesame-3\n"
BAD = [
    ("", "empty"),
    ("# nobody\n", "no key"),
    ("Ann Lee sesame", "line 1"),
    ("ann: sesame", "line 1"),
    ('ann "sesame"', "line 1"),
    ("sesame-1,sesame-2", "line 1"),
    ("ann sesame\nbob sesame", "line 2"),
    ("ann sesame\nbob ${BOB}", "line 2.*variable"),
    ("ann sésame", "ASCII"),
]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "REREAD_SECONDS", 0)
    (tmp_path / "keys").write_text(GOOD, encoding="utf-8")
    return tmp_path / "keys"


def listed(ring):
    return [(key.name, key.secret) for key in ring.current()]


@pytest.mark.parametrize("text", [GOOD, "\ufeff" + GOOD.replace("\n", " \r\n"), GOOD.replace(" ", "\t").rstrip()])
def test_as_editors_save_it(file, text):
    file.write_bytes(text.encode())
    ring = KeyRing(["flag"], str(file))
    assert listed(ring) == [("key-1", "flag"), ("ann.lee", "sesame#1"), ("key-3", "sesame-2"), ("José", "sesame-3")]
    assert "sesame" not in repr(ring.current())


@pytest.mark.parametrize(("text", "says"), [*BAD, (None, "No such file")])
def test_a_bad_file_stops_a_start_and_later_changes_nothing(file, caplog, text, says):
    before = listed(ring := KeyRing([], str(file)))
    file.unlink() if text is None else file.write_text(text, encoding="utf-8")
    with pytest.raises(BadInput, match=says):
        KeyRing([], str(file))
    assert listed(ring) == listed(ring) == before and ring.problem and len(caplog.records) == 1
    assert "sesame" not in caplog.text
    file.write_text("cy sesame-4")
    assert listed(ring) == [("cy", "sesame-4")] and not ring.problem


def test_a_name_whose_key_was_deleted_does_not_become_a_key(file):
    ring = KeyRing([], str(file))
    file.write_text("ann.lee\nsesame-2\n")
    assert "ann.lee" not in [key.secret for key in ring.current()] and "whole line" in ring.problem


@pytest.mark.parametrize(
    "text", ["${KEYS}", "$KEYS", "$keys", "a,${B:-c,d}", "sk-${KEY}", '"$KEYS"', "%KEYS%", "$(cat${IFS}k)", "{{keys}}"]
)
def test_a_variable_that_was_not_expanded_is_no_key(text):
    with pytest.raises(SettingError, match="name of a variable"):
        Settings.load({"TRTLLM_HARMONY_API_KEY": text})


@pytest.mark.parametrize("text", ["pa$$w0rd", "x7$Kq%2{a", "$2b$12$abc/def", "YWJj+/=="])
def test_a_password_with_such_signs_is_one(text):
    assert Settings.load({"TRTLLM_HARMONY_API_KEY": text}).api_key == (text,)
