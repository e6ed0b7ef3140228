"""Makes the package's log visible in a process that has set up no logging."""

import logging


def show_log() -> None:
    logger = logging.getLogger(__name__.partition(".")[0])
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] [trtllm-harmony] [%(levelname)s] %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
