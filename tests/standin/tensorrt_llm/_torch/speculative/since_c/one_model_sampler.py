"""It samples as each request asks."""


class Sampling:
    def __init__(self, config):
        self.temperatures, self.request_seeds = bytearray(8), bytearray(8)
        self.applies = ("temperature", "top_p", "top_k", "seed")
        if getattr(config, "enable_penalty", False):
            self.applies += ("presence_penalty", "frequency_penalty", "repetition_penalty")
