import json

from click.testing import CliRunner

from trtllm_harmony_fix.cli.main import main


def harmony(*arguments, **options):
    """Run `trtllm-harmony` in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]
