from pathlib import Path

from tensorrt_llm import ERA, IS_LATE

# Modules that only later eras have, found first.
if IS_LATE:
    __path__.insert(0, str(Path(__file__).with_name("since_c")))
if ERA == "D":
    __path__.insert(0, str(Path(__file__).with_name("since_d")))
