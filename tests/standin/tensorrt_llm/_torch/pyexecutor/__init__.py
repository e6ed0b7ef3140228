from tensorrt_llm import IS_LATE

if IS_LATE:
    __path__.insert(0, f"{__path__[0]}/since_c")
