import psutil

from trtllm_harmony_fix.app.exits import has_ended


def is_alive(pid):
    try:
        return not has_ended(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False
