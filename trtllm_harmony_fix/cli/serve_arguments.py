"""Separates our `--harmony-*` flags from the arguments of `trtllm-serve`."""

import os
from collections.abc import Mapping, Sequence

from ..base.files import BadInput
from ..launch.plan import Plan, make_plan
from ..launch.settings import OPTIONS, SettingError, nearest

PASS_THROUGH = {"ignore_unknown_options": True}


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Upstream's arguments, in order, and the variables that our flags set."""
    by_flag = {option.flag: option for option in OPTIONS}
    upstream, variables, remaining = [], {}, list(arguments)
    while remaining and remaining[0] != "--":
        argument = remaining.pop(0)
        if not argument.startswith("--harmony"):
            upstream.append(argument)
            continue
        flag, has_value, value = argument.partition("=")
        if not (option := by_flag.get(flag.replace("_", "-"))):
            raise SettingError(f"No such option: {flag}. {nearest(flag, by_flag)}")
        if not has_value and option.metavar is None:
            value = "1"
        elif not has_value and remaining and not remaining[0].startswith("--"):
            value = remaining.pop(0)
        if not value.strip():
            raise SettingError(f"{flag} needs a value: {option.metavar or '0|1'}.")
        variables[option.variable] = value
    return upstream + remaining, variables


def plan_of(arguments: Sequence[str], environment: Mapping[str, str] = os.environ) -> Plan:
    try:
        upstream, variables = split_arguments(arguments)
        plan = make_plan(upstream, {**environment, **variables})
    except SettingError as error:
        raise BadInput(str(error)) from error
    if plan.line and upstream and not (plan.line.model or plan.settings.recipe or plan.findings):
        raise BadInput(f"{' '.join(upstream)}: not an option of this command, and no model or recipe is given.")
    return plan
