"""It samples if it is told to. Its seed is a Python number, which a CUDA graph freezes."""


class Sampling:
    def __init__(self, config):
        self.seed = 0
        self.temperatures = getattr(config, "allow_advanced_sampling", False)
        self.applies = ("temperature", "top_p", "top_k") if self.temperatures else ()
        self.allow_advanced_sampling = self.temperatures
