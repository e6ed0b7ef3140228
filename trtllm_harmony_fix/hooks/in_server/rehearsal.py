"""Hook `rehearsal`: `trtllm-serve` stops as soon as it has accepted its flags and options."""

from typing import Any, NoReturn

from ...trtllm.lookup import Upstream, locate
from ..patcher import Patcher


class Accepted(BaseException):
    """Not an Exception, which upstream would log as its own failure."""


def install(patcher: Patcher) -> None:
    llm_class, _ = locate("build_llm")
    patcher.replace(llm_class, "args", property(fset=_stop))  # it is set before any worker starts
    patcher.replace(*locate("load_model"), _stop)  # should a release keep them under another name
    if Upstream().serve_images:  # which has no LLM
        patcher.replace(*locate("serve_images"), _stop)


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise Accepted
