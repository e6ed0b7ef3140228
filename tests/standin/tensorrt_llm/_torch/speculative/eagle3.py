class Eagle3OneModelSampler:
    def update_requests(self, state, resource_manager=None):
        raise NotImplementedError("the stand-in's executor plays its script with no sampler")
