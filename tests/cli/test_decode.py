import json
from pathlib import Path

import pytest

from cpu_rig import model
from support import hosts
from support.commands import harmony, json_lines
from support.harmony import CASES, FINAL, RECOVERABLE_CALL, SOUND_CALL

STORED = Path(__file__).parent.parent / "stored" / "capture-v1.json"
ROME_CALL = [{"name": "get_weather", "arguments": {"city": "Rome"}}]
CASE_LINES = "".join(json.dumps({k: v for k, v in case.items() if k != "expect"}) + "\n" for case in CASES)
SAVED_AS = {
    "plain": str.encode,
    "bom-crlf-blank-lines": lambda text: (
        ("\ufeff\n" + text.replace("\n", "\n\n") + "\n\n").replace("\n", "\r\n").encode()
    ),
}


def decode(tmp_path, name, content, *flags):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return harmony("decode", tmp_path / name, *flags)


@pytest.mark.parametrize("saved_as", SAVED_AS.values(), ids=SAVED_AS)
def test_cases(tmp_path, saved_as):
    result = decode(tmp_path, "cases.jsonl", saved_as(CASE_LINES), "--json")
    assert result.exit_code == 1
    for case, line in zip(CASES, json_lines(result), strict=True):
        assert line == {"id": case["id"], "finish_reason": None, **case["expect"], "faults": line["faults"]}
        assert (
            bool(line["faults"]) == (line["outcome"] in ("recovered", "unrecoverable"))
            or line["outcome"] == "truncated"
        )


@pytest.mark.parametrize("saved_as", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize(
    "text",
    [
        SOUND_CALL + "  \n",
        "<|start|>assistant" + SOUND_CALL.replace("<|end|>", "<|end|>\n"),
        json.dumps(model.encode(SOUND_CALL), indent=1),
        json.dumps(model.encode(SOUND_CALL)[:-1]),
    ],
    ids=["text", "message-a-line", "ids", "ids-without-stop"],
)
def test_a_sound_turn_in_each_form(tmp_path, saved_as, text):
    result = decode(tmp_path, "turn", saved_as(text), "--json")
    (line,) = json_lines(result)
    assert (result.exit_code, line["outcome"], line["tool_calls"]) == (0, "clean", ROME_CALL)


def test_explains_damage_and_honours_the_tools_given(tmp_path):
    result = decode(tmp_path, "turn.txt", RECOVERABLE_CALL)
    assert result.exit_code == 1 and "missing_message_token at token" in result.output
    assert "error: unknown_tool" in decode(tmp_path, "turn.txt", SOUND_CALL, "--tool", "other").output


def test_model_text_cannot_drive_the_terminal(tmp_path):
    assert "\\x1b[2J" in decode(tmp_path, "turn.txt", f"{FINAL}\x1b[2J<|return|>").output


@pytest.mark.slow
def test_a_stored_capture_opens_with_no_vocabulary(tmp_path):
    command = [Path(hosts.OURS[0]).with_name("trtllm-harmony"), "decode", "--json"]
    env = {"TIKTOKEN_ENCODINGS_BASE": str(tmp_path)}
    line = json.loads(hosts.run(None, [*command, STORED], env).stdout)
    assert (line["outcome"], line["tool_calls"], line["faults"][-1]) == ("resumed", ROME_CALL, "missing_recipient")
    text = hosts.run(None, [*command, "-"], env, input=SOUND_CALL)
    assert text.returncode == 2 and "TIKTOKEN_ENCODINGS_BASE" in text.stderr and str(tmp_path) in text.stderr


def capture_with(**changes):
    return json.dumps(json.loads(STORED.read_text()) | changes)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("", "line 1: the file is empty"),
        (b'{"output":"a"}\n\xff', "line 2: not UTF-8"),
        (CASE_LINES.encode("utf-16"), "line 1: not UTF-8 text. Save the file as UTF-8."),
        ('{"output":"a"}\n\n{"output":\n{"output":"b"}\n', "line 3: not valid JSON"),
        ('{"output":"a"}\n{"id":"x"}', "line 2: `output` is missing"),
        ('{"output":"a","tools":[{"name":3}]}', "line 1: `tools[0].function.name` must be a string"),
        ('{"output":"a","engine_finish":"eos"}', "`engine_finish`"),
        ("[1, 2,\n -3]", "item 3 of the list"),
        ("[1,\n2,\nx]", "line 3: not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("# My cases\n" + CASE_LINES, "line 1: not valid JSON"),
        ("Just some prose.", "line 1: not a capture"),
        (capture_with(version=2), "Upgrade"),
        (capture_with(bytes={}), "nothing for token"),
        (capture_with(attempts=[{"steps": [["a"]]}]), "attempts.0.steps.0.0: Input should be a valid integer"),
        (capture_with(rules={"tools": [{}]}), "rules.tools.0.name: Field required"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_unreadable_input_names_the_file_line_and_cause(tmp_path, content, says):
    result = decode(tmp_path, "bad", content, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert str(tmp_path / "bad") in result.stderr and says in result.stderr


def test_missing_file(tmp_path):
    result = harmony("decode", tmp_path / "nothing")
    assert result.exit_code == 2 and "No such file" in result.stderr
