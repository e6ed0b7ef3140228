"""Hook `rehearsal`: `trtllm-serve` stops as soon as it has accepted its flags and options."""

from typing import Any, NoReturn

from ...trtllm.lookup import Upstream, locate
from ..patcher import Patcher


class Accepted(BaseException):
    """Ends the command once its options are accepted. It is no Exception, which upstream would log as a failure."""


def install(patcher: Patcher) -> None:
    llm_class, _ = locate("build_llm")
    patcher.replace(llm_class, "args", property(fset=_stop))  # `args` is set before any worker starts
    patcher.replace(*locate("load_model"), _stop)  # in case a release has another name for `args`
    if Upstream().serve_images:  # the server for images builds no LLM
        patcher.replace(*locate("serve_images"), _stop)


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise Accepted
