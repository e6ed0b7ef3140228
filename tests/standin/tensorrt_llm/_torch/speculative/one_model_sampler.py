"""It samples if it is told to. Its seed is on the device, where a CUDA graph can advance it."""


class Sampling:
    def __init__(self, config):
        self.seed = bytearray(8)
        self.temperatures = getattr(config, "allow_advanced_sampling", False)
        self.applies = ("temperature", "top_p", "top_k") if self.temperatures else ()
        self.allow_advanced_sampling = self.temperatures
