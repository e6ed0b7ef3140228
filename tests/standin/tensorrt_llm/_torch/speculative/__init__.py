from tensorrt_llm import ERA

if ERA != "B":
    __path__.insert(0, f"{__path__[0]}/{'only_a' if ERA == 'A' else 'since_c'}")
